"""Convert a checkpoint to a GGUF file."""

import os
from pathlib import Path
from typing import BinaryIO

import gguf
import numpy as np

from fitserve.models.importer.checkpoint import Files, add_config, read_config, rope_divisors
from fitserve.models.importer.tokenizer import add_vocabulary
from fitserve.models.importer.weights import read_tensors


class Conversion:
    """Making one fetches the checkpoint and checks it. The caller keeps other processes from the same `target`."""

    def __init__(self, files: Files, target: Path) -> None:
        self._target = target
        self._partial = target.with_suffix(".partial")
        self._writer = writer = gguf.GGUFWriter(self._partial, "llama")
        writer.add_name(target.stem.removesuffix("-Q8_0"))
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)

        # The small files come first, so that a refusal costs no download of weights.
        config = read_config(files)
        add_config(writer, config)
        add_vocabulary(writer, files, config)

        self._tensors = read_tensors(files, config)
        for tensor in self._tensors:
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, raw_dtype=tensor.type)
        self._rope_divisors = divisors = rope_divisors(config)
        if divisors is not None:
            writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self._tensors)

    def write(self, *, header_only: bool = False) -> None:
        """Write the target, whole or not at all. With `header_only` it is a sparse stand-in."""
        try:
            self._writer.write_header_to_file()
            self._writer.write_kv_data_to_file()
            self._writer.write_ti_data_to_file()
            self._writer.close()
            with self._partial.open("ab") as file:  # the library's writer takes only whole tensors
                self._write_tensors(file, header_only=header_only)
                file.flush()
                os.fsync(file.fileno())
            self._partial.replace(self._target)
        finally:
            self._partial.unlink(missing_ok=True)

    def _write_tensors(self, file: BinaryIO, *, header_only: bool) -> None:
        _align(file)
        for tensor in self._tensors:
            if header_only:
                end = file.tell() + tensor.size
                file.truncate(end)
                file.seek(end)
            else:
                file.writelines(piece.tobytes() for piece in tensor.pieces())
            _align(file)
        if self._rope_divisors is not None:
            file.write(self._rope_divisors.tobytes())
            _align(file)


def _align(file: BinaryIO) -> None:
    file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
