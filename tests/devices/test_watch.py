"""`hwsel list`, and `--watch` in a real pseudo-terminal, whose screen pyte keeps."""

import json
import os
import re
import select
import signal
import subprocess
import sys

import pytest

from torch_hwsel import cli
from torch_hwsel.devices import discovery

from ..children import environment
from .conftest import card
from .lab import people, until

WATCH = [sys.executable, "-m", "torch_hwsel", "list", "--watch"]
NAMES = [
    "sweep-7",
    "[bold red]x[/] :smile: [/oops]",
    "\x1b[2J\x1b]0;title\x07x\r\ny",
    "学習\N{RIGHT-TO-LEFT OVERRIDE}7",
]


def named(lab, name):
    lab.hwsel("run", f"--name={name}", "--", "sh", "-c", "echo started; sleep 600").says("started")


class Terminal:
    def __init__(self, columns, rows, *options):
        import fcntl
        import termios

        pyte = pytest.importorskip("pyte")
        self.screen, (self.ours, theirs), self.written = pyte.Screen(columns, rows), os.openpty(), b""
        self.stream = pyte.ByteStream(self.screen)
        termios.tcsetwinsize(self.ours, (rows, columns))
        self.process = subprocess.Popen(
            [*WATCH, *options],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env=environment(TERM="xterm", COLUMNS=None, LINES=None, NO_COLOR=None, PYTHONUTF8=1),
            start_new_session=True,
            preexec_fn=lambda: (fcntl.ioctl(0, termios.TIOCSCTTY, 0), signal.signal(signal.SIGINT, signal.SIG_DFL)),
        )
        self.theirs = theirs

    def resize(self, columns, rows):
        import termios

        self.screen.resize(rows, columns)
        termios.tcsetwinsize(self.ours, (rows, columns))

    def text(self):
        while select.select([self.ours], [], [], 0.05)[0]:
            self.written += (data := os.read(self.ours, 1 << 16))
            self.stream.feed(data)
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def shows(self, condition):
        return until(lambda: condition(text := self.text()) and text)


@pytest.fixture
def terminal(nvidia):
    nvidia(card("NVIDIA-A100-SXM4-40GB", busy=90))
    opened = []
    yield lambda *args: (opened.append(Terminal(*args)), opened[-1])[1]
    for each in opened:
        each.process.kill(), each.process.wait(), os.close(each.ours), os.close(each.theirs)


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [("Ctrl-C", 130), ("SIGTERM", 143)])
def test_it_refreshes_in_place_and_leaves_the_terminal_as_it_was(ending, status, terminal, nvidia):
    window = terminal(160, 20, "0,2s")
    window.shows(lambda text: re.search(r"90% +85 C +330/400 W", text))
    nvidia(card("NVIDIA-A100-SXM4-40GB"))
    text = window.shows(lambda text: re.search(r" 0% +40 C +60/400 W", text))
    assert text.count("DEVICE") == 1 and "90%" not in text and window.screen.cursor.hidden
    os.write(window.ours, b"\x03") if ending == "Ctrl-C" else window.process.terminate()
    assert until(lambda: (window.text(), window.process.poll())[1]) == status
    window.text()
    assert window.written.rfind(b"\x1b[?1049l") > window.written.rfind(b"\x1b[?1049h") >= 0
    assert not window.screen.cursor.hidden and b"Traceback" not in window.written


@pytest.mark.slow
def test_a_resize_is_drawn_at_once_and_a_narrow_window_keeps_what_matters(terminal, lab):
    named(lab, "sweep-7")
    window = terminal(160, 20, "600")
    rows = window.shows(lambda text: "ARCH" in text and "sweep-7" in text).count("\n")
    for columns in (70, 44):
        window.written = b""
        window.resize(columns, 20)
        text = window.shows(lambda text: window.written and "ARCH" not in text and "sweep-7" in text)
        assert text.count("\n") == rows and re.search(r"(?m)^cuda:0 .*40.0 GiB +90% ", text)
        assert re.search(r"cuda:0 +holds", text)
    window.resize(8, 3)
    window.shows(lambda text: text.count("\n") == 2 and "DEVICE" not in text)
    window.resize(160, 20)
    window.shows(lambda text: "ARCH" in text and "sweep-7" in text)


@pytest.mark.slow
def test_a_jobs_name_is_text_on_a_terminal(terminal, lab):
    for name in NAMES:
        named(lab, name)
    window = terminal(200, 30)
    text = window.shows(lambda text: text.count("holds") == len(NAMES))
    assert NAMES[1] in text and "[2J ]0;title x  y" in text and not window.screen.title


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--json",)], ids=["table", "json"])
def test_in_a_pipe_it_prints_one_plain_listing_after_another(options, nvidia):
    nvidia(card(busy=90))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*WATCH, "0.05", *options], env=environment(FORCE_COLOR=1, COLUMNS=20), text=True, **pipes
    ) as run:
        lines = []
        while sum("A100" in line for line in lines) < 3:
            lines.append(run.stdout.readline())
            assert lines[-1]
        run.stdout.close()
        assert (run.wait(60), run.stderr.read()) == (141, "")
    assert "\x1b" not in "".join(lines)
    assert json.loads(lines[1])[1]["temperature"] == 85 if options else "85 C  330/400 W" in lines[2]


@pytest.mark.parametrize("seconds", ["0", "nan", "inf", "soon", "1e9"])
def test_a_bad_interval_is_refused(seconds, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["list", "--watch", seconds])
    assert "is not a number of seconds" in capsys.readouterr().err


def test_names_show_for_holders_and_waiters_and_json_keeps_its_keys(nvidia, lab, capsys):
    nvidia(card(busy=10))
    named(lab, NAMES[1])
    lab.hwsel("run", "--name", "x" * 10_000 + "\n", "--idle", "--wait", "600", "--", "true").says("in the queue")
    assert [p.name for p in (*people().holders, *people().waiting)] == [NAMES[1], "x" * 80]
    cli.main(["list"])
    assert NAMES[1] in capsys.readouterr().out
    cli.main(["list", "--json"])
    device = json.loads(capsys.readouterr().out)[1]
    assert (device["temperature"], device["power"], device["power_limit"]) == (45, 90.4, 400)
    assert device.keys() >= {
        *"index uuid free_memory utilization processes claims waiters holders others waiting".split()
    }
    assert list(device["holders"][0]) == "user pid program since memory place request name".split()


def test_only_list_remembers_adapters_and_only_while_nothing_has_changed(bare, capsys, monkeypatch):
    pytest.importorskip("wgpu")
    names = iter("abcde")
    monkeypatch.setattr(discovery.wgpu, "_adapters", lambda: [{"index": 0, "name": next(names), "arch": "Metal"}])

    def listed():
        cli.main(["list", "--json"])
        return json.loads(capsys.readouterr().out)[-1]["name"]

    assert (listed(), listed(), cli.Machine.current().devices[-1].name) == ("a", "a", "b")
    bare("dev/dri", renderD128="")
    assert (listed(), listed()) == ("c", "c")
    (discovery.wgpu.cache_directory.path() / "adapters.json").write_text("[")
    assert listed() == "d"
