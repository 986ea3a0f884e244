"""An OpenAI-style chat endpoint on the loopback interface."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

# No key or proxy of the machine's reaches a test.
ENVIRONMENT = dict.fromkeys(
    ["SHARDTUNE_JUDGE_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL", "http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"]
)


@contextmanager
def mock_judge(reply):
    """`reply(request)` gives the judge's text, or a status and a body. It may wait for `request.closing`."""
    requests, closing = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = SimpleNamespace(
                path=self.path,
                authorization=self.headers["Authorization"],
                body=body,
                text=body["messages"][-1]["content"],
                closing=closing,
            )
            requests.append(request)
            answer = reply(request)
            if closing.is_set():
                return
            if isinstance(answer, str):
                answer = 200, json.dumps({"choices": [{"message": {"role": "assistant", "content": answer}}]})
            self.send_response(answer[0])
            self.send_header("Content-Length", str(len(answer[1].encode())))
            self.end_headers()
            self.wfile.write(answer[1].encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            settings = ["eval.metrics=judge", f"eval.judge_url={url}", "eval.judge_model=wise"]
            yield SimpleNamespace(url=url, requests=requests, settings=settings)
        finally:
            closing.set()
            server.shutdown()
