"""Embeds sentences of any length with MiniLM, and finds the one that is closest to a question.

It needs the packages huggingface_hub and tokenizers, and downloads 90 MB.
"""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tilewright as tw

NAME = "Xenova/all-MiniLM-L6-v2"

tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
tokenizer.enable_padding()  # to the longest sentence of each batch
model = tw.load_onnx(hf_hub_download(NAME, "onnx/model.onnx"))


def embed(*sentences):
    """Returns a unit vector for each sentence: the mean over its tokens."""
    tokens = tokenizer.encode_batch(sentences)
    ids, mask = np.int64([each.ids for each in tokens]), np.int64([each.attention_mask for each in tokens])
    (states,) = model.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    sums = (states * mask[..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


if __name__ == "__main__":
    facts = ["Bread rises because yeast gives off gas.", "The tide follows the moon.", "Owls hunt at night."]
    vectors = embed(*facts)
    # The second shape compiles the model for all others, so only the first question waits.
    for question in "Why does the sea come and go?", "Which birds are awake after dark?", "What makes dough grow?":
        print(question, facts[np.argmax(vectors @ embed(question)[0])])
