from app.config.settings import Settings
from app.http.routes import build_app
from pool.local_model import LocalModel
from tests.support.server import CHAT, chat_body


async def test_health_and_requests_are_503_once_the_engine_has_stopped(tiny, aiohttp_client):
    settings = Settings(model=str(tiny))
    async with LocalModel.load(settings) as model:
        client = await aiohttp_client(build_app(model, settings))
        assert (await client.get("/health")).status == 200
        model._model.engine.stop()
        assert (await client.get("/health")).status == 503
        for stream in (False, True):
            assert (await client.post(CHAT, json=chat_body(stream=stream))).status == 503
        assert model.stats().slots_busy == 0
