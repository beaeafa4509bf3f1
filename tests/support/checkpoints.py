"""Copies of the fixture checkpoints, and writers of their file formats that need no PyTorch."""

import json
import pickle
import shutil
import struct
import zipfile

import numpy as np
from support import DATA, ggkit, read_gguf, refusal

FIXTURES = DATA / "convert"
DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I8": "i1", "BOOL": "?", "U8": "u1", "F8_E4M3": "S1"}


class Checkpoint:
    """A fixture model in a folder of its own, to be changed and converted."""

    def __init__(self, folder, model="llama"):
        self.folder = shutil.copytree(FIXTURES / "models" / model, folder)
        self.out = folder.with_name(folder.name + ".gguf")

    def __truediv__(self, name):
        return self.folder / name

    def edit(self, name="config.json", /, drop=(), **changes):
        values = json.loads((self / name).read_bytes()) if (self / name).exists() else {}
        (self / name).write_text(json.dumps({k: v for k, v in values.items() if k not in drop} | changes))
        return self

    def use_tokenizer(self, name, *files):
        (self / "tokenizer.json").unlink()
        for file in files:
            shutil.copy(FIXTURES / "tokenizers" / name / file, self.folder)
        return self

    def take_weights(self):
        weights = read_safetensors(self / "model.safetensors")
        (self / "model.safetensors").unlink()
        return weights

    def change_weights(self, change):
        weights = self.take_weights()
        change(weights)
        write_safetensors(self / "model.safetensors", weights)
        return self

    def shard(self):
        weights = self.take_weights()
        files = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(weights)}
        for file in set(files.values()):
            write_safetensors(self / file, {name: weights[name] for name in weights if files[name] == file})
        return self.edit("model.safetensors.index.json", weight_map=files)

    def convert(self, *flags):
        self.notes = ggkit("convert", self.folder, self.out, "--force", "--name", "test", *flags).stderr
        return read_gguf(self.out)

    def bytes(self, *flags):
        self.convert(*flags)
        return self.out.read_bytes()

    def refusal(self, *flags, **options):
        message = refusal("convert", self.folder, self.out, *flags, **options)
        assert not self.out.exists()
        return message


def read_safetensors(path):
    raw = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", raw)[0]
    table = json.loads(raw[8:start])
    table.pop("__metadata__", None)
    return {
        name: np.frombuffer(raw[start:][slice(*t["data_offsets"])], DTYPES[t["dtype"]]).reshape(t["shape"])
        for name, t in table.items()
    }


def write_safetensors(path, weights):
    table, data = {}, b""
    for name, array in weights.items():
        dtype = next(key for key, code in DTYPES.items() if array.dtype == code)
        table[name] = dict(dtype=dtype, shape=array.shape, data_offsets=[len(data), len(data) + array.nbytes])
        data += array.tobytes()
    header = json.dumps(table).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)


def pickled(value):
    """The opcodes that put a plain value on the stack."""
    return pickle.dumps(value, protocol=2)[2:-1]


def write_torch(path, weights, compression=zipfile.ZIP_STORED, first=0, flags=None):
    """F16 arrays as torch.save writes them. Each view starts at element `first` of its storage."""
    program = b"\x80\x02}("
    for name, array in weights.items():
        storage = b"(" + pickled("storage") + b"ctorch\nHalfStorage\n" + pickled(name) + pickled("cpu") + b"K\0tQ"
        view = pickled(first) + pickled(array.shape) + pickled((*array.shape[1:], 1))
        rest = b"\x89N" + pickled(flags)
        program += pickled(name) + b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + view + rest + b"tR"
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("archive/data.pkl", program + b"u.")
        for name, array in weights.items():
            archive.writestr(f"archive/data/{name}", array.tobytes())
