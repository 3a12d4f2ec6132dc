"""Make a chat model 25% smaller, and talk to it through stock transformers.

    python examples/chat.py HuggingFaceTB/SmolLM2-135M-Instruct small-chat

Needs the transformers extra. The model is calibrated on its own answers to a few requests. If you
have real conversations, use those: the pruned model stays best at what it was shown. A model as
small as this one stays fluent but loses facts, so check its answers or fine-tune it.
"""

import argparse
import itertools

import torch
import transformers

import prunus

REQUESTS = [
    "Explain {} to a child.",
    "What are three facts about {}?",
    "Write a short email to a friend about {}.",
    "Why do people care about {}?",
]
TOPICS = ["rain", "Python", "Italy", "bread", "money", "chess", "whales", "sleep", "jazz", "trains"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a Hub id or folder")
parser.add_argument("out", help="a new folder")
parser.add_argument("--tokens", type=int, default=128, help="the length of an answer")
arguments = parser.parse_args()

torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, padding_side="left")

chats = [
    [{"role": "user", "content": request.format(topic)}]
    for topic, request in itertools.product(TOPICS, REQUESTS)
]
prompts = tokenizer.apply_chat_template(
    chats, add_generation_prompt=True, padding=True, return_tensors="pt"
)
length = {"min_new_tokens": arguments.tokens, "max_new_tokens": arguments.tokens}
ids = model.generate(**prompts, do_sample=True, **length)
mask = torch.nn.functional.pad(prompts.attention_mask, (0, arguments.tokens), value=1)
batches = [
    {"input_ids": i, "attention_mask": m} for i, m in zip(ids.split(4), mask.split(4), strict=True)
]

# uniform=True keeps to widths that the config can state, so the folder loads without prunus.
# Every layer would then lose the same number of heads, which costs facts, so only MLPs are cut.
report = prunus.prune(model, ids[:1], keep_params=0.75, kinds="hidden", data=batches, uniform=True)
prunus.save(model, arguments.out)
print(report)

chat = transformers.pipeline("text-generation", arguments.out)
for question in ("What is the capital of France?", "How do I make a cup of tea?"):
    reply = chat([{"role": "user", "content": question}], do_sample=False, max_new_tokens=48)
    print(f"> {question}\n{reply[0]['generated_text'][-1]['content']}")
