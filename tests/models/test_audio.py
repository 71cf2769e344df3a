import numpy as np
import pytest

import pullback as pb
from pullback.models import _audio


def tone(hertz, rate, seconds=1):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate * seconds) / rate)


def test_wav_formats_become_the_same_waveform():
    stereo = np.column_stack([2 * tone(440, 44_100) * 32767, np.zeros(44_100)]).astype(np.int16)
    eight_bits = np.rint(tone(440, 8_000) * 128 + 128).astype(np.uint8)
    for samples, rate in ((stereo, 44_100), (eight_bits, 8_000)):
        ours = _audio.mono(samples, rate)
        np.testing.assert_allclose(ours[50:-50], tone(440, 16_000)[50:-50], atol=0.01)


@pytest.mark.parametrize(
    ("waveform", "rate", "message"),
    [(np.zeros((2, 99)), 16_000, "channels"), ([np.nan], 16_000, "finite"), ([0.0], 16, "rate=16")],
)
def test_bad_waveforms(waveform, rate, message):
    with pytest.raises(ValueError, match=message):
        _audio.mono(waveform, rate)


def test_long_audio_is_cut_in_a_pause():
    x = tone(440, 16_000, 50)
    x[24 * 16_000 : 25 * 16_000] = 0
    first, second = _audio.pieces(x, 30 * 16_000)
    assert 24 < len(first) / 16_000 < 25
    assert np.array_equal(np.concatenate([first, second]), x)


@pytest.mark.parametrize(("hertz", "mel"), [(400, 6), (1000, 15), (6400, 42)])
def test_a_tone_lands_in_its_band(hertz, mel):
    features = np.asarray(_audio.log_mel(pb.asarray(tone(hertz, 16_000), pb.float32), 80))
    assert features.shape == (80, 100)
    assert features[:, 50].argmax() == round(mel / 45.245 * 81) - 1  # 8 kHz is 45.245 mels
