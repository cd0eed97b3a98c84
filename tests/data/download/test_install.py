"""Against a server of our own on the loopback address. Every call names it as the mirror."""

import hashlib
import io
import shutil
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import make_miniature, refusal, run, snapshot

from semalign.data.download.urls import DOWNLOADS
from semalign.utils import limits

SPLIT = "photo_nlab21_seed1.json"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        content, cut = self.server.files.get(self.path[1:]), self.server.cut
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.requests.append((self.path[1:], start))
        if self.server.stalls:
            self.server.stalls -= 1
            self.rfile.read()  # until the client gives up
            return
        if content is None:
            self.send_error(403)
            return
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content) - start))
        self.send_header("Content-Type", "text/html" if content.startswith(b"<") else "application/zip")
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.end_headers()
        self.wfile.write(content[start:cut])

    def log_message(self, *_):
        pass


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def contents(folder, prefix=""):
    return {prefix + path.relative_to(folder).as_posix(): content for path, content in snapshot(folder).items()}


@pytest.fixture
def pacs(tmp_path):
    return contents(make_miniature(tmp_path / "original", "pacs") / "pacs")


@pytest.fixture
def server(pacs, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setitem(DOWNLOADS, "pacs", [replace(DOWNLOADS["pacs"][0], images=84), DOWNLOADS["pacs"][1]])
    files = {f"any/PACS/{name}": content for name, content in pacs.items()} | {"padding": bytes(3 * limits.MIB)}
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.files = {"pacs.zip": zipped(files), "pacs_splits.zip": zipped({f"splits_ssdg/{SPLIT}": "published"})}
        running.cut, running.stalls, running.requests = None, 0, []
        monkeypatch.setattr("semalign.data.download.install._RETRIES", 0)  # each waits for a second or more
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.shutdown()


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def download(server, root):
    return lambda *names: run("download", *names, "--root", root, "--mirror", f"http://127.0.0.1:{server.server_port}")


def test_a_dataset_and_its_splits_are_installed_once(server, download, root, pacs):
    download("pacs")
    assert contents(root / "pacs") == pacs | {f"splits_ssdg/{SPLIT}": b"published", "splits_ssdg/.published": b""}
    assert snapshot(root / "downloads") == {}
    download("pacs")
    assert server.requests == [("pacs.zip", 0), ("pacs_splits.zip", 0)]


def test_a_download_that_is_cut_off_resumes(server, download, root):
    server.cut = 2 * limits.MIB
    assert "a rerun resumes it" in refusal(download, "pacs")
    assert not (root / "pacs").exists()
    server.cut = None
    download("pacs")
    assert max(start for _, start in server.requests) >= limits.MIB
    assert (root / "pacs/images/photo").is_dir()


def test_a_server_that_stalls_is_asked_again(server, download, root, monkeypatch):
    monkeypatch.setattr("semalign.data.download.install._STALL_SECONDS", 1)
    monkeypatch.setattr("semalign.data.download.install._RETRIES", 1)
    server.stalls = 1
    download("pacs")
    assert server.requests[:2] == [("pacs.zip", 0)] * 2
    assert (root / "pacs/images/photo").is_dir()


def test_drives_reason_is_given(download, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("Failed to retrieve file url:\n\n\tToo many users have viewed\n\tthis file.")

    monkeypatch.setattr("gdown.download", refuse)
    assert "Too many users have viewed this file" in refusal(download, "pacs")


@pytest.mark.parametrize(
    ("served", "cause"),
    [
        (None, "refused"),
        (b"<html>Quota exceeded</html>", "may be a web page"),
        (zipped({"pacs/images/art_painting/dog/0.jpg": "x"}), "has 1 images, not 84"),
        (zipped({"readme": "x"}), "holds no images/art_painting"),
        (zipped({"../../../outside": "x"}), "outside its own folder"),
        (zipped({"a": "intact"}).replace(b"intact", b"broken"), "damaged"),
    ],
    ids=range(6),
)
def test_a_bad_download_leaves_nothing_and_an_archive_by_hand_is_taken(server, download, root, served, cause):
    good, server.files["pacs.zip"] = server.files["pacs.zip"], served
    message = refusal(download, "pacs")
    assert cause in message
    assert f"save it as {root / 'downloads/pacs.zip'}" in message
    assert [path.name for path in root.iterdir()] == ["downloads"]
    assert not list(root.parent.rglob("outside"))
    (root / "downloads/pacs.zip").write_bytes(good)
    download("pacs")
    assert (root / "pacs/images/photo").is_dir()
    assert (root / "downloads/pacs.zip").exists()


def test_an_archive_past_the_limit_is_refused_from_its_header(server, download):
    header = tarfile.TarInfo("huge")
    header.size = limits.ARCHIVE_BYTES + 1
    server.files["pacs.zip"] = header.tobuf() + bytes(1024)
    assert "past the limit of 32 GiB" in refusal(download, "pacs")


def test_a_split_that_runs_may_have_used_is_kept(download, root, said):
    (root / "pacs/splits_ssdg").mkdir(parents=True)
    (root / "pacs/splits_ssdg" / SPLIT).write_text("drawn")
    download("pacs")
    assert (root / "pacs/splits_ssdg" / SPLIT).read_text() == "drawn"
    assert "is kept, though the published file differs" in said()


def test_weights_are_held_to_their_checksum_and_one_failure_stops_no_other(server, download, root, monkeypatch):
    server.files |= {"vgg_normalised.pth": b"weights", "decoder.pth": b"weights"}
    assert "SHA-256" in refusal(download, "adain", "pacs")
    assert ((root / "weights").exists(), (root / "pacs").exists()) == (False, True)
    digest = hashlib.sha256(b"weights").hexdigest()
    monkeypatch.setitem(DOWNLOADS, "adain", [replace(source, sha256=digest) for source in DOWNLOADS["adain"]])
    download("adain")
    assert (root / "weights/decoder.pth").read_bytes() == b"weights"


def test_minidomainnet_is_put_together_and_held_to_its_lists(server, download, root, miniatures):
    for name in ("clipart", "painting", "real", "sketch", "splits_mini"):
        server.files[f"{name}.zip"] = zipped(contents(miniatures / "domainnet" / name, f"{name}/"))
    server.files["minidomainnet_splits.zip"] = zipped({"real_nlab1890_seed1.json": "published"})
    download("minidomainnet")
    assert contents(root / "domainnet/real") == contents(miniatures / "domainnet/real")
    shutil.rmtree(root / "domainnet/real/ant")
    assert "real/ant/000000.jpg" in refusal(download, "minidomainnet")
