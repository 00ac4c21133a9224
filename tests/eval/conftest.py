import functools

import pytest


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A narrow model of 700 positions, with a tokenizer and a chat template like Llama 3.1's."""
    import transformers

    from model.tokenizer.chats import CHATS, publish

    folder = tmp_path_factory.mktemp("models") / "talker"
    transformers.set_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=2400, max_position_embeddings=700, initializer_range=0.2, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return publish(folder, *CHATS["llama3.1"])


@pytest.fixture(scope="session")
def tokenizer(talker):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(talker)


@pytest.fixture(scope="session")
def parrot(talker, tmp_path_factory):
    """parrot(*tokens) is a model that answers anything with these tokens, and then its end token."""
    import torch
    import transformers

    @functools.cache
    def build(*tokens):
        folder = tmp_path_factory.mktemp("models") / "parrot"
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(talker)
        tokenizer.add_tokens([token for token in tokens if token not in tokenizer.get_vocab()])
        ids = tokenizer.convert_tokens_to_ids([*tokens, "<|end_of_text|>"])
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained(talker, eos_token_id=ids[-1]))
        with torch.no_grad():
            for name, weight in model.named_parameters():
                weight.fill_("norm" in name)
            embeddings, directions = model.model.embed_tokens.weight, torch.eye(64)
            embeddings[:] = directions[0]
            embeddings[ids] = directions[1 : len(ids) + 1]
            model.lm_head.weight[ids] = directions[: len(ids)]
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    return build


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
