"""Run the manual's terminal transcripts on GPT-2's checkpoint, and compare what they print.

`nox -s transcripts` runs this. In a transcript, a line of `...` stands for any number of lines.
"""

import pathlib
import re
import subprocess
import tempfile

from huggingface_hub import hf_hub_download

ROOT = pathlib.Path(__file__).resolve().parents[1]
TRANSCRIPT = re.compile(r"^```console\n\$ ((?:[^\n]*\\\n)*[^\n]*)\n(.*?)^```", re.S | re.M)


def lines_of(text):
    return [" ".join(line.split()) + "\n" for line in text.splitlines()]


def main():
    pages = sorted(ROOT.glob("docs/*.md"))
    transcripts = [found for page in pages for found in TRANSCRIPT.findall(page.read_text())]
    assert len(transcripts) == sum(page.read_text().count("```console") for page in pages)
    with tempfile.TemporaryDirectory() as folder:
        model = hf_hub_download("openai-community/gpt2", "model.safetensors")
        pathlib.Path(folder, "model.safetensors").symlink_to(model)
        for command, shown in transcripts:
            printed = subprocess.check_output(command, shell=True, cwd=folder, text=True)
            pattern = (r"(?:.*\n)*" if x == "...\n" else re.escape(x) for x in lines_of(shown))
            assert re.fullmatch("".join(pattern), "".join(lines_of(printed))), (
                f"$ {command}\nprinted:\n{printed}\nbut the manual shows:\n{shown}"
            )
            print(f"{command.split(' --')[0]}: passed", flush=True)


if __name__ == "__main__":
    main()
