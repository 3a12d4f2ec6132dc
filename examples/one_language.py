"""Trim a multilingual encoder to one language, prune it, and load it in sentence-transformers.

    python examples/one_language.py sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2 \\
        english.txt small

Needs the sentence-transformers extra. Give it much text, a sentence or paragraph to a line: words
that the text lacks are afterwards spelt in shorter tokens than the model is used to.
"""

import argparse

from sentence_transformers import SentenceTransformer

import prunus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a Hub id or folder")
parser.add_argument("texts", help="a file or folder of text in the language to keep")
parser.add_argument("out", help="a new folder")
parser.add_argument("--ratio", type=float, default=0.25, help="the share of each layer to remove")
arguments = parser.parse_args()

model = prunus.load(arguments.model)
dense = sum(weight.numel() for weight in model.parameters())
prunus.trim_vocabulary(model, model.tokenizer, arguments.texts)
print(prunus.prune(model, ratio=arguments.ratio, data=arguments.texts, uniform=True))
prunus.save(model, arguments.out)

small = SentenceTransformer(arguments.out)
left = sum(weight.numel() for weight in small.parameters())
print(f"{len(small.tokenizer):,} tokens, and {left:,} parameters: {left / dense:.0%} of {dense:,}.")
