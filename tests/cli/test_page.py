"""The server's chat page, in headless Chromium."""

import json
import subprocess
from contextlib import contextmanager

from serving import serve
from test_generate import scripted

MARKUP = "<img/src=x/onerror=document.title=1><b>Hi</b>&amp;"
TALK = """(async () => {
    const until = async ready => { while (!ready()) await new Promise(done => setTimeout(done, 10)); };
    const get = id => document.getElementById(id);
    const say = async words => {
        get('text').value = words;
        get('text').dispatchEvent(new KeyboardEvent('keydown', {key: 'Enter'}));
        await until(() => get('send').textContent === 'Send');
    };
    await until(() => get('key')?.hidden === false);
    get('key').value = 'secret';
    get('key').dispatchEvent(new Event('change'));
    await until(() => get('name').textContent !== 'ggkit');
    await say('<i>One</i>');
    await say('Two');
    return [get('name'), ...get('log').querySelectorAll('*')].map(part => [part.className, part.textContent]);
})()"""


@contextmanager
def browser(chromium, profile):
    """Gives a function that sends a command of the DevTools protocol and waits for its result, or for an event."""
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--no-proxy-server", "--disable-background-networking"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", f"--user-data-dir={profile}"]
    command = ["sh", "-c", 'exec "$@" --remote-debugging-pipe 3<&0 4>&1 >&2', "sh", chromium, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def call(method, session=None, event=None, **params):
            message = {"id": 1, "method": method, "params": params} | ({"sessionId": session} if session else {})
            process.stdin.write(json.dumps(message).encode() + b"\0")
            process.stdin.flush()
            while True:
                answer = json.loads(b"".join(iter(lambda: process.stdout.read(1) or b"\0", b"\0")))
                if answer.get("method") == event:
                    return answer.get("params") or answer["result"]

        try:
            yield call
        finally:
            process.terminate()


def test_a_chat_works_and_markup_stays_text(tmp_path, chromium):
    """The template refuses a second question unless the first reply came with it."""
    template = "{% if messages[-1].content == 'Two' and messages|length != 3 %}{{ raise_exception('') }}{% endif %}:"
    model = scripted(tmp_path, "<think>", "<u>Hm.", "</think>", MARKUP, "</s>", template=template)
    with serve(model, "-a", "<s>bard", "--api-key", "secret") as server, browser(chromium, tmp_path / "user") as call:
        target = call("Target.createTarget", url="about:blank")
        session = call("Target.attachToTarget", flatten=True, **target)["sessionId"]
        call("Page.enable", session)
        call("Page.navigate", session, "Page.frameNavigated", url=f"http://127.0.0.1:{server.port}/")
        deadline = "new Promise((_, fail) => setTimeout(fail, 60000))"
        result = call(
            "Runtime.evaluate",
            session,
            expression=f"Promise.race([{TALK}, {deadline}])",
            awaitPromise=True,
            returnByValue=True,
        )
    reply = [["reasoning", "<u>Hm."], ["assistant", MARKUP]]
    assert result["result"].get("value") == [
        ["", "<s>bard"],
        ["user", "<i>One</i>"],
        *reply,
        ["user", "Two"],
        *reply,
    ], result
