import json

import pytest

from tests.support.models import GRANITE, folder_of

pytestmark = pytest.mark.clients

REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 8, 32, 16


def test_a_benchmark_measures_every_request(run, python_bin, server, environment, tmp_path):
    report = tmp_path / "report.json"
    options = {
        "backend": f"openai_http,target={server.url},api_key={environment['OPENAI_API_KEY']}",
        "tokenizer": f"huggingface_auto,model={folder_of(GRANITE)}",
        "data": f"synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={OUTPUT_TOKENS}",
        "profile": "concurrent,streams=4",
        "constraint": f"max_requests,count={REQUESTS}",
        "output": f"json,path={report}",
    }
    flags = [f"--{name}=kind={value}" for name, value in options.items()]
    run(python_bin / "guidellm", "run", "--disable-progress", *flags)

    [benchmark] = json.loads(report.read_text())["benchmarks"]
    totals = {"successful": REQUESTS, "errored": 0, "incomplete": 0, "total": REQUESTS}
    assert benchmark["metrics"]["request_totals"] == totals
    requests = benchmark["requests"]["successful"]
    assert [request["output_tokens"] for request in requests] == [OUTPUT_TOKENS] * REQUESTS
    for request in requests:
        assert request["prompt_tokens"] > PROMPT_TOKENS  # The server counts the template too.
        assert request["time_to_first_token_ms"] is not None
