"""These tests compare the decoders of sound with decoding the whole file."""

import json
import random
import sys

import numpy as np
import pytest
import soundfile
import torch
from packing import write_files
from recordings import m4a, movie, plain_sound, sound, tones
from support import assert_same, cli, run

from zmqloader import StoreDataset, StoreError, ZmqLoader, audio, pack
from zmqloader._store.byte_sources import LocalFile

FORMS = [
    ("WAV", "PCM_16"), ("WAV", "PCM_24"), ("WAV", "FLOAT"), ("WAV", "ULAW"), ("WAV", "IMA_ADPCM"),
    ("FLAC", None), ("AIFF", None), ("NIST", None), ("OGG", "VORBIS"), ("OGG", "OPUS"),
    ("MP3", None),
]  # fmt: skip


def stored(tmp_path, files, decoder=None, **options):
    if not (tmp_path / "store").exists():
        pack(({"audio": file} for file in files), tmp_path / "store", audio=["audio"], **options)
    return StoreDataset(tmp_path / "store", decoders={"audio": decoder} if decoder else None)


def crops_and_starts(crop, slack, count=8):
    for seed in range(count):
        random.seed(seed)
        yield crop(), random.Random(seed).randint(0, slack)


@pytest.mark.parametrize(("form", "subtype"), FORMS)
@pytest.mark.parametrize("compress", [False, True])
def test_a_crop_is_exactly_a_window_of_the_whole(tmp_path, form, subtype, compress):
    data = sound(150_000, channels=2, form=form, subtype=subtype)
    whole = stored(tmp_path, [data], compress=compress)[0]["audio"]
    assert (whole.dtype, whole.flags.writeable) == (np.float32, True)
    np.testing.assert_allclose(whole, plain_sound(data), atol=1e-6)
    decoder = audio.RandomCrop(0.25)
    dataset = stored(tmp_path, [], decoder)
    for read in lambda: dataset[0]["audio"], lambda: decoder(data):
        for crop, start in crops_and_starts(read, whole.shape[1] - 4000):
            assert_same(crop, whole[:, start : start + 4000].copy())


def test_aac_is_read_with_pyav(tmp_path):
    whole = stored(tmp_path, [m4a(32_000)])[0]["audio"]
    assert whole.shape[0] == 2 and 32_000 <= whole.shape[1] < 34_100
    assert 0.2 < whole.std() < 0.4
    dataset = stored(tmp_path, [], audio.RandomCrop(0.5))
    for crop, start in crops_and_starts(lambda: dataset[0]["audio"], whole.shape[1] - 8000):
        assert_same(crop, whole[:, start : start + 8000].copy())


def test_tags_need_not_be_utf8():
    data = m4a(5000)
    assert b"Lavf" in data
    assert_same(audio.Decode()(data.replace(b"Lavf", b"L\xe0vf")), audio.Decode()(data))


def test_whole_numbers_from_pyav_are_scaled():
    np.testing.assert_allclose(audio.Decode()(m4a(5000, codec="alac")), tones(5000, 2).T, atol=1e-4)


def test_the_decoders_leave_no_threads_for_a_fork_to_hang_on(tmp_path):
    write_files(tmp_path, {"a.m4a": m4a(9000), "a.mp4": movie(20, codec="libx264")})
    code = """if True:
        import av, gc, os, soxr, threading, zmqloader as z
        gc.disable()
        before = len(os.listdir("/proc/self/task"))
        z.audio.Decode(8000)(open("a.m4a", "rb").read())
        z.pack([{"v": "a.mp4"}], "store", videos=["v"])
        z.StoreDataset("store", decoders={"v": z.video.RandomClip(2, 12)})[0]
        print(len(os.listdir("/proc/self/task")) - before - threading.active_count() + 1)
    """
    assert run([sys.executable, "-c", code], cwd=tmp_path).stdout == "0\n"


@pytest.mark.parametrize(("own", "rate"), [(44100, 16000), (8000, 22050), (48000, 16000)])
def test_a_resampled_crop_lines_up_with_the_resampled_whole(own, rate):
    data = sound(own + 7, own, channels=2, form="FLAC")
    whole = audio.Decode(rate, mono=True)(data)
    assert whole.shape == (1, -(-(own + 7) * rate // own))
    crop, needed = audio.RandomCrop(0.2, rate=rate, mono=True), rate // 5
    for window, start in crops_and_starts(lambda: crop(data), whole.shape[1] - needed):
        np.testing.assert_allclose(window, whole[:, start : start + needed], atol=1e-4)


def test_resampling_keeps_the_pitch_and_the_timing(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.sin(np.arange(44100) * 2000 / 44100), 44100, "FLOAT")
    (result,) = audio.Decode(16000)((tmp_path / "a.wav").read_bytes())
    expected = np.sin(np.arange(16000) * 2000 / 16000)
    np.testing.assert_allclose(result[200:-200], expected[200:-200], atol=1e-3)


def test_a_short_sound_is_padded_only_on_request():
    data = sound(800)
    with pytest.raises(ValueError, match=r"lasts 0\.05 s.*pad_if_needed"):
        audio.RandomCrop(0.1)(data)
    padded = audio.RandomCrop(0.1, pad_if_needed=True)(data)
    assert_same(padded, np.pad(plain_sound(data), ((0, 0), (0, 800))))


def test_a_crop_reads_little_of_a_long_sound(tmp_path, monkeypatch):
    dataset, sizes = stored(tmp_path, [sound(2_000_000)], audio.RandomCrop(1)), []
    read = LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda *a: sizes.append(a[2]) or read(*a))
    assert dataset[0]["audio"].shape == (1, 16000)
    assert 32_000 < sum(sizes) < 400_000


def test_damage_under_the_decoder_is_an_error_and_never_silence(tmp_path):
    dataset = stored(tmp_path, [sound(400_000, form="FLAC")], audio.Decode())
    with open(tmp_path / "store/data.mdb", "r+b") as file:
        file.seek(300_000)
        file.write(b"damage")
    with pytest.raises(StoreError, match="damaged"):
        dataset[0]


def test_a_users_decoder_gets_the_files_bytes(tmp_path):
    data = sound()
    assert stored(tmp_path, [data], lambda file: file == data)[0]["audio"] is True
    wrapped = stored(tmp_path, [], lambda file: 2 * audio.Decode()(file))
    assert_same(wrapped[0]["audio"], 2 * plain_sound(data).copy())


@pytest.mark.parametrize(("rates", "rate"), [((8000, 8000), 8000), ((8000, 16000), None)])
def test_info_gives_the_rate_as_a_number(tmp_path, rates, rate):
    stored(tmp_path, [sound(800, one) for one in rates], audio.Decode(8000))
    field = json.loads(cli("info", tmp_path / "store", "--json").stdout)["fields"]["audio"]
    assert (field["dtype"], field["rate"]) == ("float32", rate)


def test_different_rates_are_pointed_out_until_one_is_chosen(tmp_path, recwarn):
    files = [sound(800, 8000), sound(1600, 16000)]
    dataset = stored(tmp_path, files, audio.Decode(8000))
    assert [sample["audio"].shape for sample in dataset] == [(1, 800)] * 2
    assert not recwarn
    with pytest.warns(UserWarning, match="different sample rates"):
        stored(tmp_path, [])


def test_batches_do_not_depend_on_the_workers(tmp_path, pool):
    files = [sound(4000, seed=n, form="FLAC") for n in range(6)]
    dataset = stored(tmp_path, files, audio.RandomCrop(0.1, rate=8000))

    def batches(**options):
        torch.manual_seed(0)
        return list(ZmqLoader(dataset, 3, **options))

    assert batches()[0]["audio"].shape == (3, 1, 800)
    assert_same(batches(num_workers=2), batches())
    assert_same(batches(pools=pool.address), batches())


@pytest.mark.parametrize(
    "make", [lambda: audio.Decode(0), lambda: audio.Decode(True), lambda: audio.RandomCrop(-1)]
)
def test_bad_arguments_are_refused(make):
    with pytest.raises(ValueError, match="must be a number"):
        make()


def test_the_decoders_need_no_torch(tmp_path):
    stored(tmp_path, [sound()])
    code = "import sys, zmqloader as z; z.video, z.StoreDataset('store')[0]"
    done = run([sys.executable, "-c", f"{code}; print('torch' in sys.modules)"], cwd=tmp_path)
    assert done.stdout == "False\n"
