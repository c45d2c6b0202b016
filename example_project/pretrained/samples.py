"""The examples' samples. A real project has its own, such as logged requests."""

import subprocess
import tempfile
from pathlib import Path

from scipy.io import wavfile


def lines(name):
    return Path(__file__).with_name(name).read_text("utf-8").splitlines()


def chats():
    return [{"prompt": [{"role": "user", "content": line}]} for line in lines("prompts.txt")]


def translations():
    pairs = (line.split("\t") for line in lines("translations.tsv"))
    return [{"prompt": f"translate English to German: {english}", "german": german} for english, german in pairs]


def recordings():
    return [{"audio": spoken(sentence), "said": sentence} for sentence in lines("sentences.txt")[:24]]


def spoken(text):
    """A waveform at 16 kHz, from the speech synthesiser Flite."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "speech.wav")
        subprocess.run(["flite", "-voice", "slt", "-t", text, "-o", path], check=True)
        return wavfile.read(path)[1].astype("float32") / 32768
