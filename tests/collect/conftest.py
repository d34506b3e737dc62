import pytest

TEXTS = ["the cat sat", "a dog ran far on the mat", "home", "the dog sat on a cat", "a cat ran home", "far", "the mat"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(TEXTS).split()))]


@pytest.fixture(scope="session")
def texts():
    return TEXTS


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import BertTokenizer

    return BertTokenizer(vocab={word: at for at, word in enumerate(WORDS)})


@pytest.fixture(scope="session")
def bert(tmp_path_factory, tokenizer):
    """A small saved model's folder."""
    from transformers import BertConfig, BertModel

    folder = tmp_path_factory.mktemp("bert")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(WORDS), max_position_embeddings=16, **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def table(tmp_path):
    rows = [f"{text},{at % 3}" for at, text in enumerate(TEXTS)]
    (tmp_path / "data.csv").write_text("\n".join(["text,split", *rows]))
    return tmp_path / "data.csv"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
