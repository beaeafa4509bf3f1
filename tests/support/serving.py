"""A running `ggkit serve`, and plain HTTP to it."""

import http.client
import json
import os
import re
import subprocess
import time
from contextlib import contextmanager

from support import GGKIT


class Server:
    def __init__(self, process, port):
        self.process, self.port = process, port

    def send(self, path, body=None, method=None, **headers):
        """Returns the connection, with the request sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=200)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def ask(self, path, body=None, status=200, **options):
        connection = self.send(path, body, **options)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        assert response.status == status, text
        self.headers = response.headers
        return json.loads(text) if response.headers.get_content_type() == "application/json" else text

    def refusal(self, path, body=None, status=400, **options):
        return self.ask(path, body, status, **options)["error"]["message"]

    def events(self, path, body):
        *lines, last = re.findall(r"^data: (.*)\n", self.ask(path, body | {"stream": True}), re.M)
        assert last == "[DONE]"
        return [json.loads(line) for line in lines]

    def metrics(self):
        return {name: int(value) for name, value in re.findall(r"^ggkit_(\w+) (\d+)$", self.ask("/metrics"), re.M)}

    def metric(self, name):
        return self.metrics()[name]

    def await_metric(self, name, value):
        for _ in range(6000):
            if self.metric(name) == value:
                return
            time.sleep(0.01)
        raise AssertionError(f"{name} never became {value}")


@contextmanager
def serve(model, *flags, **env):
    """On the way out it must stop cleanly, having logged no request."""
    command = [GGKIT, "serve", model, "--port", 0, "-t", 1, *flags]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, env=os.environ | env) as process:
        try:
            log = ""
            while "listening on" not in log:
                line = process.stderr.readline()
                assert line, log
                log += line
            yield Server(process, int(line.rsplit(":", 1)[1]))
            process.terminate()
            rest = process.stderr.read()
            assert process.wait() == 0 and re.fullmatch(r"(.*finishing the replies.*\n)?", rest), rest
        finally:
            process.kill()
