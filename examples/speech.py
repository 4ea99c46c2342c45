"""Speech recognition, from folders like LibriSpeech's to a few training steps on a pool.

python examples/speech.py [FOLDER [OPTIONS OF PACK]]

It needs the audio extra. In the made-up recordings, each letter is a tone.
"""

from pathlib import Path

import numpy as np
import soundfile
import torch
from made_up import store_and_pool, train
from torch import nn

from zmqloader import LengthBatchSampler, StoreDataset, ZmqLoader, audio

RATE, HOP = 16_000, 320
LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ '"


def write_speech(folder: Path) -> None:
    rng, lines = np.random.default_rng(0), []
    (chapter := folder / "19/198").mkdir(parents=True)
    for number in range(48):
        letters = rng.integers(0, 26, rng.integers(3, 20))
        pitch = np.repeat(200 + 100 * letters, 2205)  # for a tenth of a second each
        tones = 0.3 * np.sin(np.cumsum(pitch) * 2 * np.pi / 22_050)
        soundfile.write(chapter / f"19-198-{number:04}.flac", tones, 22_050)
        lines.append(f"19-198-{number:04} {''.join(LETTERS[n] for n in letters)}\n")
    (chapter / "19-198.trans.txt").write_text("".join(lines))


def pad(samples: list) -> tuple:
    """Runs on the pool. It returns the padded sounds and the letters, each with their lengths."""
    sounds = [torch.from_numpy(sound[0]) for sound, _ in samples]
    texts = [[1 + LETTERS.index(c) for c in text.upper() if c in LETTERS] for _, text in samples]
    return (
        nn.utils.rnn.pad_sequence(sounds, batch_first=True),
        torch.tensor([len(sound) for sound in sounds]),
        torch.tensor([letter for text in texts for letter in text]),
        torch.tensor([len(text) for text in texts]),
    )


def main() -> None:
    torch.manual_seed(0)
    with store_and_pool(write_speech) as (store, pool):
        decoders = {"audio": audio.Decode(RATE, mono=True)}
        speech = StoreDataset(store, fields=("audio", "text"), decoders=decoders)
        seconds = speech.lengths("audio")
        batches = LengthBatchSampler(seconds, max_total=4 * seconds.max())
        model = nn.Sequential(
            nn.Conv1d(1, 64, HOP, HOP), nn.ReLU(), nn.Conv1d(64, 1 + len(LETTERS), 1)
        )

        def loss_of(sounds, frames, letters, counts) -> torch.Tensor:
            scores = model(sounds[:, None]).permute(2, 0, 1).log_softmax(2)
            return nn.functional.ctc_loss(scores, letters, frames // HOP, counts)

        with ZmqLoader(speech, batch_sampler=batches, collate_fn=pad, pools=pool) as loader:
            train(model, loader, loss_of)


if __name__ == "__main__":
    main()
