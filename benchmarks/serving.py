"""Eight clients of `lmloom serve` on loopback, beside `model.generate` on the same prompts."""

import concurrent.futures
import functools
import re
import statistics
import subprocess
import sys
import warnings

import openai

import harness
import lmloom

NAME, TOKENS, ROUNDS = "hf:HuggingFaceTB/SmolLM2-135M", 64, 5
ANIMALS = ["dog", "old cat", "young horse", "bird", "big brown bear", "wolf", "sly red fox", "lion"]
PROMPTS = [f"One day the {animal} went to the" for animal in ANIMALS]


def ask(client: openai.OpenAI, stream: bool, prompt: str) -> str:
    options = {"model": NAME, "prompt": prompt, "max_tokens": TOKENS, "temperature": 0}
    reply = client.completions.create(**options, stream=stream)
    return "".join(each.choices[0].text for each in (reply if stream else [reply]))


def together(client: openai.OpenAI, stream: bool) -> list[str]:
    with concurrent.futures.ThreadPoolExecutor(len(PROMPTS)) as pool:
        return [*pool.map(functools.partial(ask, client, stream), PROMPTS)]


def main() -> None:
    print(harness.machine())
    warnings.filterwarnings("ignore", "deprecated")  # The client says so of completions.
    model = lmloom.load(NAME, device="cpu", weights="auto")
    direct = functools.partial(model.generate, PROMPTS, max_tokens=TOKENS, temperature=0, bos=False)
    command = [sys.executable, "-m", "lmloom", "serve", NAME, "--port=0", "--device=cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://\S+/v1", server.stderr.readline())[0]
            client = openai.OpenAI(base_url=address, api_key="none")
            jobs = [functools.partial(together, client, stream) for stream in (False, True)]
            written = direct()
            assert [each.text for each in written] == jobs[0]() == jobs[1]()
            own, *served = harness.rounds(ROUNDS, direct, *jobs)
        finally:
            server.terminate()
    print(
        f"generate: {sum(len(each.ids) for each in written) / statistics.median(own):.0f} tokens/s"
    )
    for name, seconds in zip(("whole replies", "streams"), served, strict=True):
        print(f"the server, {name}: {harness.ratio(own, seconds)}")


if __name__ == "__main__":
    main()
