"""Downloading and unpacking. Every download names the tests' own loopback server as the mirror."""

import hashlib
import io
import random
import shutil
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from support import make_miniature, refusal, run, snapshot

from semalign.data.download.install import DamagedArchiveError, unpack
from semalign.data.download.urls import DOWNLOADS
from semalign.utils import limits

SPLIT = "photo_nlab21_seed1.json"

needs_tar_filter = pytest.mark.skipif(not hasattr(tarfile, "data_filter"), reason="tar needs Python 3.11.4 or later")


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


def tarred(files, links=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, target in links:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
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


@pytest.mark.slow
def test_a_server_that_stalls_is_retried(server, download, root, monkeypatch):
    monkeypatch.setattr("semalign.data.download.install._STALL_SECONDS", 1)
    monkeypatch.setattr("semalign.data.download.install._RETRIES", 1)
    server.stalls = 1
    download("pacs")
    assert server.requests[:2] == [("pacs.zip", 0)] * 2
    assert (root / "pacs/images/photo").is_dir()


def test_google_drives_reason_is_reported(download, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("Failed to retrieve file url:\n\n\tToo many users have viewed\n\tthis file.")

    monkeypatch.setattr("gdown.download", refuse)
    assert "Too many users have viewed this file" in refusal(download, "pacs")


@pytest.mark.parametrize(
    ("served", "cause"),
    [
        (None, "refused"),
        (b"<html>Quota exceeded</html>", "may be a web page"),
        (zipped({"pacs/images/art_painting/dog/0.jpg": "x"}), "has 1 image, not 84"),
        (zipped({"readme": "x"}), "does not contain images/art_painting"),
        (zipped({"../../../outside": "x"}), "outside its own folder"),
        (zipped({"a": "intact"}).replace(b"intact", b"broken"), "damaged"),
    ],
    ids=range(6),
)
def test_a_bad_download_leaves_nothing_and_an_archive_saved_by_hand_is_used(server, download, root, served, cause):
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


@needs_tar_filter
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


def test_weights_are_checked_against_their_checksum_and_one_failure_stops_no_other(server, download, root, monkeypatch):
    server.files |= {"vgg_normalised.pth": b"weights", "decoder.pth": b"weights"}
    assert "SHA-256" in refusal(download, "adain", "pacs")
    assert ((root / "weights").exists(), (root / "pacs").exists()) == (False, True)
    digest = hashlib.sha256(b"weights").hexdigest()
    monkeypatch.setitem(DOWNLOADS, "adain", [replace(source, sha256=digest) for source in DOWNLOADS["adain"]])
    download("adain")
    assert (root / "weights/decoder.pth").read_bytes() == b"weights"


def test_minidomainnet_is_assembled_and_checked_against_its_lists(server, download, root, miniatures):
    for name in ("clipart", "painting", "real", "sketch", "splits_mini"):
        server.files[f"{name}.zip"] = zipped(contents(miniatures / "domainnet" / name, f"{name}/"))
    server.files["minidomainnet_splits.zip"] = zipped({"real_nlab1890_seed1.json": "published"})
    download("minidomainnet")
    assert contents(root / "domainnet/real") == contents(miniatures / "domainnet/real")
    shutil.rmtree(root / "domainnet/real/ant")
    assert "real/ant/000000.jpg" in refusal(download, "minidomainnet")


every_format = pytest.mark.parametrize("pack", [zipped, pytest.param(tarred, marks=needs_tar_filter)])


@pytest.fixture
def unpack_bytes(tmp_path, root):
    """Unpack an archive's bytes into `root`, and return the files that are there afterwards."""

    def unpack_into_root(content):
        (tmp_path / "archive").write_bytes(content)
        unpack(tmp_path / "archive", root)
        return contents(root)

    root.mkdir()
    return unpack_into_root


@every_format
def test_system_files_are_not_unpacked(unpack_bytes, pack):
    files = {"./a/0.jpg": b"image", "__MACOSX/a/0.jpg": b"x", "a/._0.jpg": b"x", ".DS_Store": b"x"}
    assert unpack_bytes(pack(files)) == {"a/0.jpg": b"image"}


def test_backslashes_in_a_zip_separate_folders(unpack_bytes):
    assert unpack_bytes(zipped({"a\\": b"", "a\\0.jpg": b"image"})) == {"a/0.jpg": b"image"}


@every_format
@pytest.mark.parametrize("name", ["../outside", "..\\outside", "{tmp_path}/outside"])
def test_a_path_outside_the_folder_is_refused_before_anything_is_written(unpack_bytes, root, tmp_path, pack, name):
    archive = pack({"first": b"x", name.format(tmp_path=tmp_path): b"x"})
    assert "outside its own folder" in refusal(unpack_bytes, archive)
    assert not list(root.iterdir()) and not (tmp_path / "outside").exists()


@needs_tar_filter
def test_a_link_in_a_tar_is_skipped(unpack_bytes, tmp_path):
    assert unpack_bytes(tarred({"up/file": b"x"}, links=[("up", "..")])) == {"up/file": b"x"}
    assert not (tmp_path / "file").exists()


@every_format
@pytest.mark.parametrize("limit", ["ARCHIVE_FILES", "ARCHIVE_BYTES", "free space"])
def test_too_large_an_archive_is_refused_before_anything_is_written(unpack_bytes, root, monkeypatch, pack, limit):
    if limit == "free space":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1))
    else:
        monkeypatch.setattr(limits, limit, 1)
    message = refusal(unpack_bytes, pack({"a": b"x", "b": b"x"}))
    assert ("is free" if limit == "free space" else "past the limit") in message
    assert not list(root.iterdir())


@every_format
def test_a_truncated_archive_is_reported_as_damaged(unpack_bytes, pack):
    archive = pack({"a": random.Random(0).randbytes(100_000)})
    with pytest.raises(DamagedArchiveError):
        unpack_bytes(archive[:50_000])


def test_without_the_extraction_filter_a_tar_is_refused_and_a_zip_still_unpacks(unpack_bytes, monkeypatch):
    monkeypatch.delattr(tarfile, "data_filter", raising=False)
    assert "needs Python 3.11.4" in refusal(unpack_bytes, tarred({"a": b"x"}))
    assert unpack_bytes(zipped({"a": b"x"})) == {"a": b"x"}
