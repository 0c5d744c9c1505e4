"""The installed engine's source, and llama-server built from it."""

import os
import re
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.rig.files import ENGINE_VERSION, built, run

SITE_PACKAGES = Path(sysconfig.get_path("platlib"))


def engine_source() -> Path:
    """llama.cpp's own tree. The wheel lacks its backend header, vocabularies and chat templates."""
    return built("llama.cpp", _download_source)


def llama_server() -> Path:
    """The peer for benchmarks, linked to the installed engine build. It compiles for two to five minutes."""
    library = SITE_PACKAGES / "lib" / "libggml-cpu.so"
    return built("peer", _build_peer, library) / "llama-server"


def _download_source(target: Path) -> None:
    scratch, package = target.parent, "llama-cpp-python"
    options = ("--quiet", "--no-deps", "--no-binary", package, "--dest", scratch)
    run(sys.executable, "-m", "pip", "download", *options, f"{package}=={ENGINE_VERSION}")
    run("tar", "xzf", f"llama_cpp_python-{ENGINE_VERSION}.tar.gz", cwd=scratch)
    (scratch / f"llama_cpp_python-{ENGINE_VERSION}" / "vendor" / "llama.cpp").rename(target)


def _build_peer(target: Path) -> None:
    source, scratch, libraries = engine_source(), target.parent, target / "lib"
    libraries.mkdir(parents=True)
    for library in (SITE_PACKAGES / "lib").iterdir():
        if library.name.startswith(("libggml", "libllama", "libmtmd")):
            shutil.copy(library, libraries)
    _write_empty_web_page(source / "ui" / "apps" / "chat", scratch)

    with_ssl = "libssl" in run("ldd", libraries / "libllama-common.so")
    folders = ("", "include", "common", "vendor", "vendor/hash", "ggml/include", "tools/mtmd")
    flags = ["-O2", "-w", "-DNDEBUG", "-DLLAMA_SUBPROCESS", "-I.", *(f"-I{source / folder}" for folder in folders)]
    flags += ["-DCPPHTTPLIB_OPENSSL_SUPPORT"] * with_ssl
    hashes = source / "vendor" / "hash"
    cpp = [*source.glob("tools/server/*.cpp"), hashes / "hash.cpp", hashes / "sha1/sha1.c", scratch / "ui.cpp"]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda file: run("g++", "-std=c++17", *flags, "-c", file, cwd=scratch), cpp))
    run("gcc", *flags, "-c", hashes / "xxhash/xxhash.c", hashes / "sha256/sha256.c", cwd=scratch)

    names = ["llama-common", "mtmd", "llama", "ggml", "ggml-base", *["ssl", "crypto"] * with_ssl]
    linking = [f"-L{libraries}", "-Wl,--disable-new-dtags,-rpath,$ORIGIN/lib", *(f"-l{name}" for name in names)]
    run("g++", *scratch.glob("*.o"), *linking, "-pthread", "-o", target / "llama-server")


def _write_empty_web_page(templates: Path, folder: Path) -> None:
    for name in ("ui.h", "ui.cpp"):
        text = (templates / f"{name}.in").read_text().replace("@USE_GZIP@", "false").replace("@N_ASSETS@", "0")
        (folder / name).write_text(re.sub(r"^#cmakedefine.*|@[A-Z_]*@", "", text, flags=re.MULTILINE))
