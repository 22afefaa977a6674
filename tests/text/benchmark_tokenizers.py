"""Times our tokenizer beside the tokenizers library, on one thread, in CPU seconds.

Usage: benchmark_tokenizers.py BUILD DATA.jsonl MODEL_FOLDER...
"""

import json
import os
import sys
import time
from pathlib import Path

from text_driver import Driver
from tokenizers import Tokenizer


def time_library(folder, texts):
    start = time.process_time()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    loaded = time.process_time()
    tokenizer.encode_batch_fast(texts)
    return {"load": loaded - start, "encode": time.process_time() - loaded}


def main(build, data, *folders):
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    texts = [cell for line in data.read_bytes().splitlines() for cell in json.loads(line).values()]
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    print(f"{len(texts)} texts, {megabytes:.1f} MB")
    for folder in folders:
        with Driver(build / "bin", folder) as ours:
            results = {"finetune": ours("time", texts=texts), "tokenizers": time_library(folder, texts)}
        for name, seconds in results.items():
            print(f"{folder.name:12} {name:12} load {seconds['load']:.2f} s, {megabytes / seconds['encode']:.1f} MB/s")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
