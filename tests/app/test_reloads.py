"""Reloads that are asked for faster than they end."""

import asyncio
from functools import partial

import pytest

from app.cli.commands import build_parser
from app.config.keys import find_key
from app.config.live import LiveConfig
from app.config.resolved import resolve_config
from app.state import ServerState
from pool.catalog import Catalog
from tests.pool.test_catalog import until


class GatedCatalog(Catalog):
    """Notes each config's `max_waiting`, and applies it once the gate is open."""

    def __init__(self):
        super().__init__()
        self.gate, self.seen = asyncio.Event(), []

    async def apply(self, wanted):
        self.seen += [each.max_waiting for each in wanted.values()]
        await self.gate.wait()
        return await super().apply(wanted)


@pytest.fixture
def write(tmp_path, small):
    def write(number):
        text = f'model = "{small}"\ndevice = "cpu"\n'
        text += f'max_waiting = {number}\napi_key = "key-{number}"'
        (tmp_path / "hotslot.toml").write_text(text)

    write(1)
    return write


@pytest.fixture
async def state(write, tmp_path):
    flags = build_parser().parse_args(["serve", "--config", str(tmp_path / "hotslot.toml")])
    yield (state := ServerState(GatedCatalog(), LiveConfig(partial(resolve_config, flags, {}))))
    await state.catalog.close()


async def test_a_burst_reads_a_broken_config_once(state, write):
    write("many")
    outcomes = await asyncio.gather(*(state.reload() for _ in range(500)))
    assert all("line 3" in str(each) for each in outcomes)
    assert state.reloads == {"applied": 0, "failed": 1}


async def test_one_reload_runs_and_one_waits_while_keys_change_at_once(state, write):
    reloads = [state.reload()]
    await until(lambda: state.catalog.seen)
    for number in (2, 3, 4):
        write(number)
        reloads.append(state.reload())
        await until(lambda key=f"key-{number}": find_key(state.config.keys, key))
    assert not any(each.done() for each in reloads)
    state.catalog.gate.set()
    assert await asyncio.gather(*reloads) == [True] * 4
    assert state.catalog.seen == [1, 4]
    assert state.reloads == {"applied": 2, "failed": 0}
