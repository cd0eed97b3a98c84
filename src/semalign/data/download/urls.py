"""The URLs of the benchmarks, their published splits and the AdaIN weights, and how to verify each download."""

from dataclasses import dataclass

from semalign.data.benchmarks import DIGITS_DG, OFFICE_HOME, PACS, Benchmark


@dataclass(frozen=True)
class Download:
    """One file to download and install.

    Attributes:
        file: Its name in `<root>/downloads`, and on a mirror.
        url: Where it is published.
        destination: Where it is installed, relative to the dataset root.
        marker: For an archive, a glob pattern for something inside the folder to install. Empty for a plain file.
        images: The number of images that it must hold, or 0. This stands in for a checksum, as the authors of the
            archives publish none.
        sha256: The SHA-256 of a plain file, if it is known.
        is_splits: Whether it holds published labeled/unlabeled split files.
    """

    file: str
    url: str
    destination: str
    marker: str = ""
    images: int = 0
    sha256: str = ""
    is_splits: bool = False


def _drive(file_id: str) -> str:
    return f"https://drive.google.com/uc?id={file_id}"


def _archive(benchmark: Benchmark, file_id: str, marker: str) -> Download:
    return Download(f"{benchmark.folder}.zip", _drive(file_id), benchmark.folder, marker, sum(benchmark.domain_sizes))


def _splits(key: str, file_id: str, destination: str) -> Download:
    return Download(f"{key}_splits.zip", _drive(file_id), destination, "*_nlab*_seed*.json", is_splits=True)


def _domainnet(domain: str, folder: str = "") -> Download:
    url = f"https://csr.bu.edu/ftp/visda/2019/multi-source/{folder}{domain}.zip"
    return Download(f"{domain}.zip", url, f"domainnet/{domain}", "aircraft_carrier")


def _adain(file: str, sha256: str) -> Download:
    url = f"https://github.com/naoto0804/pytorch-AdaIN/releases/download/v0.0.0/{file}"
    return Download(file, url, f"weights/{file}", sha256=sha256)


# The files behind each name that `semalign download` takes.
DOWNLOADS: dict[str, list[Download]] = {
    "pacs": [
        _archive(PACS, "1m4X4fROCCXMO0lRLrr6Zz9Vb3974NWhE", "images/art_painting"),
        _splits("pacs", "1PSliZDI9D-_Wrr3tfRzGVtN2cpM1892p", "pacs/splits_ssdg"),
    ],
    "officehome": [
        _archive(OFFICE_HOME, "1gkbf_KaxoBws-GWT3XIPZ7BnkqbAxIFa", "art/train"),
        _splits("officehome", "1hASLWAfkf4qj-WXU5cx9uw9rQDsDvSyO", "office_home_dg/splits_ssdg"),
    ],
    "digitsdg": [
        _archive(DIGITS_DG, "15V7EsHfCcfbKgsDmzQKj_DfXt_XYp_P7", "mnist/train"),
        _splits("digitsdg", "1ltgwO_HMnv9UudYmk3IfTaEUtDa2dLNF", "digits_dg/splits_ssdg"),
    ],
    "minidomainnet": [
        _domainnet("clipart", "groundtruth/"),
        _domainnet("painting", "groundtruth/"),
        _domainnet("real"),
        _domainnet("sketch"),
        Download(
            "splits_mini.zip", _drive("15rrLDCrzyi6ZY-1vJar3u7plgLe4COL7"), "domainnet/splits_mini", "clipart_train.txt"
        ),
        _splits("minidomainnet", "1j7tdAXH-AWH5HmO9L0wPrRw9mw1zI9lW", "domainnet/splits_mini_ssdg"),
    ],
    "adain": [
        _adain("vgg_normalised.pth", "804ca2835ecf7539f0cd2a7ac3c18ce81e6f8468969ae7117ac0c148d286bb4a"),
        _adain("decoder.pth", "379ca41d59f3a37eed3599bbbc2560c19da5c458870a5ffd3a9dd41aa88f9472"),
    ],
}
