"""`hijax-hub run` answers as Transformers does. Here `tokenizers` is of its version 0."""

import subprocess
import sys

import transformers


def test_two_turns_with_a_system_prompt(smol):
    questions, system = ["Name a colour.", "Écris « été » en japonais."], "Be brief."
    options = ["--format", "none", "--system", system, "--temperature", "0", "-n", "12"]
    command = [sys.executable, "-m", "hijax_hub", "run", smol, *options]
    ours = subprocess.check_output(command, input="\n".join(questions), encoding="utf-8")

    tokenizer = transformers.AutoTokenizer.from_pretrained(smol)
    model = transformers.AutoModelForCausalLM.from_pretrained(smol, dtype="float32")
    messages = [{"role": "system", "content": system}]
    for question in questions:
        messages.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)
        answer = tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer.rstrip("\ufffd")})
    assert ours == "".join(f"{message['content']}\n" for message in messages[2::2])
