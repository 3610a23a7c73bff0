import ssl
import subprocess

from tests.support.server import DEADLINE, HOTSLOT, Server, chat_body, run_health_check, wait_until


def test_an_exported_folder_is_served_under_v3_over_tls(small, tmp_path):
    folder, certificate, key = tmp_path / "export", tmp_path / "cert.pem", tmp_path / "key.pem"
    export = [HOTSLOT, "export", small, "--output", folder, "--served-model-name", "org/tiny"]
    subprocess.run([*export, "--graph-queue-size", "300"], check=True, timeout=DEADLINE)
    assert "is in the way" in subprocess.run(export, capture_output=True, text=True).stderr
    moved = folder.rename(tmp_path / "moved")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test"
    request += f" -addext subjectAltName=IP:127.0.0.1 -keyout {key} -out {certificate}"
    subprocess.run(request.split(), check=True, capture_output=True)

    flags = "--ssl-certfile", certificate, "--ssl-keyfile", key, "--max-num-seqs", 299
    tls = ssl.create_default_context(cafile=certificate)
    with Server(None, "--config", moved / "config.json", *flags, tls=tls) as server:
        assert server.url.startswith("https://")
        assert run_health_check(server.port) == (0, "")
        replies = [server.request(f"/v{n}/chat/completions", chat_body()) for n in (1, 3)]
        assert replies[0].content == replies[1].content
        assert server.request("/v3/models/org/tiny").json["id"] == "org/tiny"
        for path in ("/v2/health/ready", "/v2/health/live", "/v2/models/org/tiny/ready"):
            assert server.request(path).status == 200
        assert server.request("/v2/models/other/ready").error(404)
        [version] = server.request("/v1/config").json["org/tiny"]["model_version_status"]
        assert version["state"] == "AVAILABLE"
        assert "299 slots (graph-queue-size 300). In OVMS: " in server.log

        subprocess.run(request.split(), check=True, capture_output=True)
        assert server.request("/v1/config/reload", b"").status == 200
        assert (
            ssl.get_server_certificate(("127.0.0.1", int(server.port))) == certificate.read_text()
        )

        graph = moved / small.name / "graph.pbtxt"
        graph.write_text(graph.read_text().replace(": 300", ": 0"))
        wait_until(lambda: "off (graph-queue-size 0)" in server.log)
        assert server.log.count("INFO Loading") == 1
