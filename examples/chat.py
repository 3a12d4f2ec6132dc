"""Make a chat model smaller, and talk to it through stock transformers and llama.cpp.

    python examples/chat.py HuggingFaceTB/SmolLM2-135M-Instruct small --llama-cpp path/to/llama.cpp

Needs the transformers extra. --llama-cpp names the source of llama.cpp, whose programs must be on
the PATH. The model is calibrated on its own answers to a few requests. If you have real
conversations, use those: the pruned model stays best at what it was shown. A model as small as
this one stays fluent but loses facts, so check its answers or fine-tune it.
"""

import argparse
import subprocess

import transformers

import prunus

REQUESTS = [
    "Explain {} to a child.",
    "What are three facts about {}?",
    "Write a short email to a friend about {}.",
    "Why do people care about {}?",
]
TOPICS = ["rain", "Python", "Italy", "bread", "money", "chess", "whales", "sleep", "jazz", "trains"]
QUESTIONS = ["What is the capital of France?", "How do I make a cup of tea?"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a Hub id or folder")
parser.add_argument("out", help="a new folder")
parser.add_argument("--keep", type=float, default=0.85, help="the share of parameters to keep")
parser.add_argument("--llama-cpp", help="the folder with convert_hf_to_gguf.py")
arguments = parser.parse_args()


def chat(text):
    return [{"role": "user", "content": text}]


model = prunus.load(arguments.model).float()
requests = [chat(request.format(topic)) for topic in TOPICS for request in REQUESTS]

# The target keeps to widths that the config can state, so the folder loads without prunus.
# Every layer would then lose the same number of heads, which costs facts, so only MLPs are cut.
options = {"keep_params": arguments.keep, "kinds": "hidden", "target": "llama.cpp"}
print(prunus.prune(model, data=requests, **options))
prunus.save(model, arguments.out)

stock = transformers.pipeline("text-generation", arguments.out)
for question in QUESTIONS:
    reply = stock(chat(question), do_sample=False, max_new_tokens=48)
    print(f"> {question}\ntransformers: {reply[0]['generated_text'][-1]['content']}")

if arguments.llama_cpp:
    floats, integers = f"{arguments.out}.gguf", f"{arguments.out}-q8.gguf"
    prunus.export(model, floats, converter=arguments.llama_cpp)
    subprocess.run(["llama-quantize", floats, integers, "Q8_0"], check=True, capture_output=True)
    command = [
        "llama-completion",
        "-m",
        integers,
        "--jinja",
        "--single-turn",
        "--no-display-prompt",
    ]
    for question in QUESTIONS:
        asking = [*command, "--temp", "0", "-n", "48", "-p", question]
        reply = subprocess.run(asking, check=True, capture_output=True, text=True)
        print(f"> {question}\nllama.cpp: {reply.stdout.strip()}")
