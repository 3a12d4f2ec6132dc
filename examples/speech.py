"""Prune Whisper, and transcribe with it.

    python examples/speech.py openai/whisper-tiny CLIPS small-whisper

CLIPS is a folder of some dozens of WAV files of speech, with no transcripts. Needs the transformers
and audio extras.
"""

import argparse
from pathlib import Path

import soundfile
import soxr
import transformers

import prunus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a Hub id or folder")
parser.add_argument("clips", type=Path)
parser.add_argument("out", help="a new folder")
parser.add_argument("--ratio", type=float, default=0.25)
arguments = parser.parse_args()

dense = transformers.WhisperForConditionalGeneration.from_pretrained(arguments.model)
model = transformers.WhisperForConditionalGeneration.from_pretrained(arguments.model)
processor = transformers.AutoProcessor.from_pretrained(arguments.model)


def features(file):
    sound, rate = soundfile.read(file, always_2d=True)
    sound = soxr.resample(sound.mean(1), rate, 16_000)
    return processor(sound, sampling_rate=16_000, return_tensors="pt").input_features


def transcribed(clip):
    """The decoder is calibrated on what the dense model hears."""
    ids = dense.generate(clip, return_dict_in_generate=True).sequences
    return {"input_features": clip, "decoder_input_ids": ids}


clips = [features(file) for file in sorted(arguments.clips.glob("*.wav"))]
held_out, batches = clips[:3], [transcribed(clip) for clip in clips[3:]]
report = prunus.prune(model, batches[0], ratio=arguments.ratio, kinds="hidden", data=batches)
prunus.save(model, arguments.out)
print(report)

small = prunus.load(arguments.out)
for clip in held_out:
    for name, each in (("Dense", dense), ("Pruned", small)):
        print(f"{name}:", processor.decode(each.generate(clip)[0], skip_special_tokens=True))
