"""Packs what a TPU VM needs into one archive: this very tpuframe, the config and local files."""

import base64
import dataclasses
import hashlib
import importlib.metadata
import io
import os
import pathlib
import tarfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tpuframe.config import Section, yaml_text
from tpuframe.config.sources import bundled_configs
from tpuframe.errors import UserError
from tpuframe.launch import packages
from tpuframe.launch.environment import exports
from tpuframe.launch.local_files import FAMILIES
from tpuframe.run import RunConfig

MAX_BYTES = 2**30

# The archive unpacks into a run's folder on each worker. Training starts in WORK.
WORK = "work"
CONFIG = "config.yaml"
REQUIREMENTS = "requirements.txt"
SECRETS = "secrets.sh"

# Hidden files may hold secrets, so only these travel unasked. They describe a T5X array.
_ZARR_FILES = (".zarray", ".zattrs", ".zgroup", ".zmetadata")


def config_text(config: RunConfig) -> str:
    """Leaves defaults unwritten, since a written one would override a pretrained model's own."""
    return yaml_text.dump(_as_written(config))


def _as_written(section: Section) -> dict[str, Any]:
    values = section.to_mapping()
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if isinstance(value, Section):
            values[field.name] = _as_written(value)
        elif field.name not in section.given_keys and value == field.default:
            del values[field.name]
    return values


def shipped_files(files: Mapping[str, pathlib.Path]) -> dict[str, pathlib.Path]:
    """With each folder replaced by its files. Raises if they are too large."""
    shipped = {name: file for place, path in files.items() for name, file in _walk(place, path)}
    sizes = {file: file.stat().st_size for file in shipped.values()}
    if sum(sizes.values()) > MAX_BYTES:
        raise UserError(
            f"the local files to ship hold over {MAX_BYTES / 2**30:g} GiB (the largest is "
            f"{max(sizes, key=sizes.__getitem__)}); copy them to gs:// and name them there."
        )
    return shipped


def write_bundle(
    target: pathlib.Path,
    config: RunConfig | None,
    files: Mapping[str, pathlib.Path],
    requirements: Sequence[str],
    secrets: Mapping[str, str] | None = None,
    families: Mapping[str, str] | None = None,
    extras: Sequence[str] = (),
    rewritten: Mapping[str, bytes] | None = None,
) -> None:
    """`extras` are tpuframe's. `rewritten` holds other contents for some of the files."""
    wheel_name, wheel = build_wheel()
    chosen = f"[{','.join(dict.fromkeys(['tpu', *extras]))}]"
    wanted = [f"./{wheel_name}{chosen}", *packages.pinned(f"tpuframe{chosen}", requirements)]
    generated = {
        wheel_name: wheel,
        REQUIREMENTS: "".join(f"{line}\n" for line in wanted).encode(),
        SECRETS: os.fsencode("".join(f"{line}\n" for line in exports(secrets or {}))),
    }
    generated |= {f"{WORK}/{name}": content for name, content in (rewritten or {}).items()}
    if config is not None:
        generated[CONFIG] = config_text(config).encode()
    if families:
        lines = [f"[{FAMILIES}]", *(f"{name} = {value}" for name, value in families.items()), ""]
        folder = f"{WORK}/shipped_families-0.dist-info"
        generated[f"{folder}/METADATA"] = b"Name: shipped_families\nVersion: 0\n"
        generated[f"{folder}/entry_points.txt"] = "\n".join(lines).encode()
    target.touch(0o600)  # scp gives the copy this mode too.
    with tarfile.open(target, "w:gz", compresslevel=1, dereference=True) as archive:
        for name, content in generated.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o600
            archive.addfile(entry, io.BytesIO(content))
        for name, file in shipped_files(files).items():
            if f"{WORK}/{name}" not in generated:
                archive.add(file, f"{WORK}/{name}")


def build_wheel() -> tuple[str, bytes]:
    """A wheel of the running package, whether that is a checkout or was itself a wheel."""
    distribution = importlib.metadata.distribution("tpuframe")
    stem = f"tpuframe-{distribution.version}"
    files = dict(_walk("tpuframe", pathlib.Path(__file__).resolve().parents[1]))
    files |= {f"tpuframe/bundled_configs/{n}.yaml": file for n, file in bundled_configs().items()}
    contents = {name: file.read_bytes() for name, file in files.items()}
    for name in ("METADATA", "entry_points.txt"):
        contents[f"{stem}.dist-info/{name}"] = (distribution.read_text(name) or "").encode()
    contents[f"{stem}.dist-info/WHEEL"] = (
        b"Wheel-Version: 1.0\nGenerator: tpuframe\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    )
    record = f"{stem}.dist-info/RECORD"
    rows = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in contents.items()]
    contents[record] = "".join([*rows, f"{record},,\n"]).encode()
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return f"{stem}-py3-none-any.whl", wheel.getvalue()


def _walk(place: str, path: pathlib.Path) -> Iterator[tuple[str, pathlib.Path]]:
    """The file at `path`, or the files under it that are neither hidden nor Python's caches."""
    if path.is_file():
        yield place, path
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = sorted(n for n in folders if n != "__pycache__" and not n.startswith("."))
        visible = [n for n in sorted(names) if not n.startswith(".") or n in _ZARR_FILES]
        for file in (pathlib.Path(folder, name) for name in visible):
            yield os.path.normpath(f"{place}/{file.relative_to(path)}"), file


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
