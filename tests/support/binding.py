"""The public API through ctypes, as another language would bind it."""

import ctypes as c

from support import BUILD, VALUE_TYPES

C_TYPES = dict(u8=c.c_uint8, i8=c.c_int8, u16=c.c_uint16, i16=c.c_int16, u32=c.c_uint32, i32=c.c_int32)
C_TYPES |= dict(u64=c.c_uint64, i64=c.c_int64, f32=c.c_float, f64=c.c_double, bool=c.c_bool)
REPORT = c.CFUNCTYPE(c.c_bool, c.c_void_p, c.c_char_p, c.c_uint64, c.c_uint64)
READ = c.CFUNCTYPE(c.c_bool, c.c_void_p, c.c_int64, c.c_int64, c.c_void_p)
RESERVED = c.c_uint64 * 8


def record(base=c.Structure, **fields):
    return type("record", (base,), {"_fields_": list(fields.items())})


Error = record(status=c.c_int, message=c.c_char * 1020)
Str = record(ptr=c.c_void_p, len=c.c_size_t)
Array = record(type=c.c_int, count=c.c_size_t, items=c.c_void_p)
Content = record(c.Union, u=c.c_uint64, i=c.c_int64, f=c.c_double, s=Str, array=Array)
Value = record(type=c.c_int, content=Content)
TensorInfo = record(name=Str, type=c.c_char_p, rank=c.c_int, dim=c.c_int64 * 4, bytes=c.c_uint64)
Progress = record(report=REPORT, user=c.c_void_p)
RowSource = record(read=READ, user=c.c_void_p)
WriteOptions = record(
    container=c.c_int,
    overwrite=c.c_bool,
    plain=c.c_bool,
    keep_non_finite=c.c_bool,
    threads=c.c_int,
    split_max_bytes=c.c_uint64,
    split_max_tensors=c.c_uint64,
    progress=Progress,
    reserved=RESERVED,
)
OpenOptions = record(form=c.c_int, no_trial=c.c_bool, threads=c.c_int, progress=Progress, reserved=RESERVED)
QuantizeOptions = record(
    recipe=c.c_char_p,
    rules=c.POINTER(c.c_char_p),
    rule_count=c.c_size_t,
    imatrix=c.c_char_p,
    pure=c.c_bool,
    allow_requantize=c.c_bool,
    threads=c.c_int,
    progress=Progress,
    self_calibrate=c.c_bool,
    reserved=c.c_uint64 * 7,
)
Finding = record(next=c.c_void_p, check=c.c_char_p, verdict=c.c_int, tensor=Str, text=Str)
CANONICAL, STORED, GGJT = 0, 1, 1


class Failure(Exception):
    pass


def load():
    lib = c.CDLL(str(BUILD / "libggkit.so"))
    results = dict(key_count=c.c_size_t, tensor_count=c.c_size_t, key=Str, tensor=TensorInfo, note=c.c_char_p)
    for name, result in (results | dict(get=c.c_bool, find_tensor=c.c_bool, tensor_data=c.c_void_p)).items():
        getattr(lib, f"gk_file_{name}").restype = result
    return lib


def decode(value):
    """A value as its type, spelled as in support.Gguf, and its content."""
    type, content = VALUE_TYPES[value.type], value.content
    if type == "string":
        return type, c.string_at(content.s.ptr, content.s.len).decode(errors="surrogateescape")
    if type != "array":
        return type, getattr(content, type[0].replace("b", "u"))
    type = VALUE_TYPES[content.array.type]
    items = (C_TYPES.get(type, Str if type == "string" else Value) * content.array.count).from_address(
        content.array.items
    )
    if type == "array":
        return decode(items[0])[0] + "[]", [decode(item)[1] for item in items]
    return type + "[]", [
        c.string_at(s.ptr, s.len).decode(errors="surrogateescape") for s in items
    ] if type == "string" else list(items)


class File:
    def __init__(self, path=None, function="open", *options):
        self.lib, self.handle, self.kept = load(), c.c_void_p(), []
        self.check("create", c.byref(self.handle)) if path is None else self.check(
            function, path, *options, c.byref(self.handle)
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.lib.gk_file_close(self.handle)

    def raw(self, name, *args):
        def convert(arg):
            if isinstance(arg, c.Structure):
                return c.byref(arg)
            return (
                c.c_int64(arg)
                if isinstance(arg, int)
                else str(arg).encode()
                if hasattr(arg, "__fspath__") or isinstance(arg, str)
                else arg
            )

        return getattr(self.lib, f"gk_file_{name}")(*map(convert, args))

    def check(self, name, *args):
        error = Error()
        if self.raw(name, *args, error):
            raise Failure(error.message.decode())

    def call(self, name, *args):
        self.check(name, self.handle, *args)

    def text(self, string):
        raw = string.encode(errors="surrogateescape")
        self.kept.append(c.create_string_buffer(raw))
        return Str(c.addressof(self.kept[-1]), len(raw))

    def encode(self, type, value):
        if type == "string":
            return Value(VALUE_TYPES.index(type), Content(s=self.text(value)))
        if not type.endswith("[]"):
            return Value(VALUE_TYPES.index(type), Content(**{type[0].replace("b", "u"): value}))
        type = type[:-2]
        if type.endswith("[]"):
            type, items = "array", (Value * len(value))(*(self.encode(type, item) for item in value))
        else:
            items = (C_TYPES.get(type, Str) * len(value))(*(map(self.text, value) if type == "string" else value))
        self.kept.append(items)
        return Value(
            VALUE_TYPES.index("array"), Content(array=Array(VALUE_TYPES.index(type), len(value), c.addressof(items)))
        )

    def set(self, key, type, value):
        before = len(self.kept)
        self.call("set", key, self.encode(type, value))
        for buffer in self.kept[before:]:  # The library has its own copy.
            c.memset(buffer, 0xEE, c.sizeof(buffer))

    def values(self):
        keys = [self.raw("key", self.handle, index) for index in range(self.raw("key_count", self.handle))]
        values = {c.string_at(key.ptr, key.len).decode(): Value() for key in keys}
        return {key: decode(value) for key, value in values.items() if self.raw("get", self.handle, key, value)}

    def put(self, name, type, shape, data):
        """`data` is bytes, or a function from the first row and a count to bytes or None."""
        info = TensorInfo(self.text(name), type.encode(), len(shape), tuple(shape))
        if callable(data):
            self.kept.append(
                READ(
                    lambda _, first, count, dst: bool((rows := data(first, count)) and c.memmove(dst, rows, len(rows)))
                )
            )
            return self.call("put_rows", info, RowSource(self.kept[-1]))
        self.kept.append(data)
        info.bytes = len(data)
        self.call("put_tensor", info, data)

    def find(self, name):
        index = c.c_size_t()
        return index.value if self.raw("find_tensor", self.handle, name, c.byref(index)) else None

    def tensors(self):
        """Type, shape and bytes by name."""
        result = {}
        for index in range(self.raw("tensor_count", self.handle)):
            info = self.raw("tensor", self.handle, index)
            rows, mapped = c.create_string_buffer(info.bytes), self.raw("tensor_data", self.handle, index)
            self.call("read_rows", index, 0, info.dim[1] * info.dim[2] * info.dim[3], rows)
            assert not mapped or c.string_at(mapped, info.bytes) == rows.raw
            result[c.string_at(info.name.ptr, info.name.len).decode()] = (
                info.type.decode(),
                tuple(info.dim[: info.rank]),
                rows.raw,
            )
        return result

    def write(self, path, **options):
        self.call("write", path, WriteOptions(**options))
        return path
