"""One command makes a sentence encoder as small as a floor on its quality allows. Then it serves.

The text is the Python language reference that ships with Python, so only the model is downloaded.
"""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from sentence_transformers import SentenceTransformer

import prunus
from prunus.base.timing import compare

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--min-agreement", default="97%")
options = parser.parse_args()

prose = " ".join(" ".join(topics.values()).split())
sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{30,120}\.", prose)))
unseen = sentences[::4][:64]
seen = [sentence for sentence in sentences if sentence not in unseen]

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "sentences.txt").write_text("\n".join(seen), encoding="utf-8")
    command = ["prunus", "prune", options.model, "--min-agreement", options.min_agreement]
    command += ["--bits", "8", "--data", f"{folder}/sentences.txt", "--out", f"{folder}/small"]
    print("$", shlex.join(command), flush=True)
    subprocess.run([sys.executable, "-m", "prunus.cli", *command[1:]], check=True)
    small = prunus.load(Path(folder, "small"))

print(f"Compiling it, and encoding {len(unseen)} sentences that it has not seen", flush=True)
models = {"dense": SentenceTransformer(options.model, device="cpu"), "small": prunus.compile(small)}
calls = {
    name: partial(each.encode, unseen, convert_to_tensor=True) for name, each in models.items()
}
for name, timing in compare(calls, rounds=5).items():
    print(f"{name}: {len(unseen) / timing.median:.0f} sentences a second")
cosine = torch.cosine_similarity(calls["dense"](), calls["small"]()).mean()
print(f"Mean cosine between their embeddings: {cosine:.3f}")
