import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from puna.errors import ModelFileError, ModelNotFoundError, PunaError, UnsupportedError
from puna.gguf import read, read_metadata

WEIGHTS = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)
VALUES = {
    "u8": (200, gguf.GGUFValueType.UINT8),
    "i8": (-100, gguf.GGUFValueType.INT8),
    "u16": (60_000, gguf.GGUFValueType.UINT16),
    "i16": (-30_000, gguf.GGUFValueType.INT16),
    "u32": (2**32 - 1, gguf.GGUFValueType.UINT32),
    "i32": (-(2**31), gguf.GGUFValueType.INT32),
    "u64": (2**64 - 1, gguf.GGUFValueType.UINT64),
    "i64": (-(2**63), gguf.GGUFValueType.INT64),
    "f32": (0.5, gguf.GGUFValueType.FLOAT32),
    "f64": (0.1, gguf.GGUFValueType.FLOAT64),
    "flag": (True, gguf.GGUFValueType.BOOL),
    "text": ("größer", gguf.GGUFValueType.STRING),
    "texts": (["a", "", "🦙"], gguf.GGUFValueType.ARRAY),
    "nested": ([["a"], ["b", "c"]], gguf.GGUFValueType.ARRAY),
}


def write(path, alignment=None, **options):
    """A file by the gguf package's writer."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, (value, kind) in VALUES.items():
        writer.add_key_value(key, value, kind)
    writer.add_array("integers", [3, -1])
    writer.add_tensor("odd", WEIGHTS[0, :5].astype(np.float16))
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("quantized", gguf.quantize(WEIGHTS, q8_0), raw_dtype=q8_0)
    writer.add_tensor("plain", WEIGHTS)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def string(text):
    return struct.pack("<Q", len(text)) + text


def pair(key, kind, value):
    return string(key) + struct.pack("<I", kind) + value


def entry(name=b"w", widths=(8,), kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(widths)}QIQ", len(widths), *widths, kind, offset)


def handmade(pairs=(), entries=(), version=3):
    return b"GGUF" + struct.pack("<IQQ", version, len(entries), len(pairs)) + b"".join([*pairs, *entries]) + bytes(256)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return write(tmp_path_factory.mktemp("sound") / "model.gguf")


@pytest.fixture
def shards(tmp_path):
    write(tmp_path / "model.gguf", split_max_tensors=1)
    return sorted(tmp_path.iterdir())


def test_reads_every_value_type(sound):
    metadata = read_metadata(sound)
    for key, (value, _) in VALUES.items():
        assert (metadata[key], type(metadata[key])) == (value, type(value))
    assert metadata.integers("integers").tolist() == [3, -1]


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_tensors_agree_with_the_gguf_package(tmp_path, alignment):
    path = write(tmp_path / "model.gguf", alignment)
    ours = read(path).tensors
    theirs = gguf.GGUFReader(path).tensors
    assert list(ours) == [tensor.name for tensor in theirs]
    for expected in theirs:
        tensor = ours[expected.name]
        assert (tensor.shape, tensor.format.name) == (tuple(expected.shape[::-1]), expected.tensor_type.name)
        assert not tensor.data.flags.writeable
        tensor.drop_pages()
        assert tensor.data.tobytes() == expected.data.tobytes()


def test_reads_version_2_and_a_scalar(tmp_path):
    (path := tmp_path / "old.gguf").write_bytes(handmade(entries=[entry(widths=())], version=2))
    assert read(path).tensors["w"].shape == (1,)


def test_any_shard_opens_the_model(shards):
    for shard in shards:
        model = read(shard)
        assert (model.path, list(model.paths)) == (shards[0], shards)
        assert list(model.tensors) == ["odd", "quantized", "plain"]
        assert model.tensors["plain"].data.tobytes() == WEIGHTS.tobytes()
        assert read_metadata(shard).text("text") == "größer"


def test_a_missing_misplaced_or_renamed_shard_is_named(shards):
    renamed = shards[1].rename(shards[1].with_name("other.gguf"))
    with pytest.raises(ModelFileError, match=r"00002-of-00003\.gguf is missing"):
        read(shards[0])
    with pytest.raises(ModelFileError, match="one of 3 shards"):
        read(renamed)
    shards[1].write_bytes(shards[2].read_bytes())
    with pytest.raises(ModelFileError, match="not shard 2 of 3"):
        read(shards[0])


def test_only_a_file_is_opened(tmp_path):
    for path in (tmp_path, tmp_path / "absent.gguf"):
        with pytest.raises(ModelNotFoundError):
            read(path)


def test_every_cut_is_noticed(sound, tmp_path):
    data = sound.read_bytes()
    for length in range(len(data)):
        (path := tmp_path / f"{length}.gguf").write_bytes(data[:length])
        with pytest.raises(ModelFileError):
            read(path)


FAULTS = {
    "not a GGUF file": b"version https://git-lfs",
    "version 1": handmade(version=1),
    "claims 1099511627776 metadata keys": b"GGUF" + struct.pack("<IQQ", 3, 0, 1 << 40),
    "claims 1099511627776 tensors": b"GGUF" + struct.pack("<IQQ", 3, 1 << 40, 0),
    "claims 1099511627776 strings": handmade([pair(b"k", 9, struct.pack("<IQ", 8, 1 << 40))]),
    "claims 1099511627776 lists": handmade([pair(b"k", 9, struct.pack("<IQ", 9, 1 << 40))]),
    "runs past the end": handmade([pair(b"k", 9, struct.pack("<IQ", 6, 1 << 63))]),
    "nest more than": handmade([pair(b"k", 9, struct.pack("<IQ", 9, 1) * 2000)]),
    "unknown value type": handmade([pair(b"k", 13, b"")]),
    "neither true nor false": handmade([pair(b"k", 7, b"\2")]),
    "not UTF-8": handmade([pair(b"k", 8, string(b"\xff"))]),
    "not printable": handmade([pair(b"\x1b[2J", 0, b"\0")]),
    "key k appears twice": handmade([pair(b"k", 0, b"\0")] * 2),
    "not a power of two": handmade([pair(b"general.alignment", 0, b"\3")]),
    "at least 1": handmade([pair(b"general.alignment", 0, b"\0")]),
    "tensor w appears twice": handmade(entries=[entry(), entry(offset=32)]),
    "overlaps": handmade(entries=[entry(widths=(9,)), entry(b"v", offset=32)]),
    "gap before": handmade(entries=[entry(), entry(b"v", offset=64)]),
    "not aligned": handmade(entries=[entry(offset=4)]),
    "5 dimensions": handmade(entries=[entry(widths=(1,) * 5)]),
    "shape .* in F32": handmade(entries=[entry(widths=(0, 1 << 62))]),
    "shape .* in Q8_0": handmade(entries=[entry(widths=(16, 2), kind=8)]),
    "before the tensor w does": handmade(entries=[entry(widths=(1 << 32, 1 << 32))]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(tmp_path, fault):
    (path := tmp_path / "bad.gguf").write_bytes(FAULTS[fault])
    with pytest.raises(ModelFileError, match=fault):
        read(path)


def test_an_unknown_weight_type_spares_the_metadata(tmp_path):
    (path := tmp_path / "new.gguf").write_bytes(handmade([pair(b"k", 0, b"\7")], [entry(b"novel", kind=999)]))
    with pytest.raises(UnsupportedError, match=r"novel.*999"):
        read(path)
    assert read_metadata(path).integer("k") == 7


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 640), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_corrupt_header_is_refused_in_one_line_or_is_consistent(sound, changes):
    data = bytearray(sound.read_bytes())
    for position, byte in changes:
        data[position] = byte
    path = sound.with_name("corrupt.gguf")
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    try:
        model = read(path)
    except PunaError as error:
        assert "\n" not in str(error)
    else:
        for tensor in model.tensors.values():
            assert tensor.data.size * tensor.format.block == np.prod(tensor.shape) * tensor.format.size
