"""LangChain's class sends OpenAI's token ids by default. It must get the vectors that the texts themselves get."""

import gzip
import hashlib
import os
from pathlib import Path

from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings
from openai import OpenAI

# There is no network for tiktoken to download its vocabulary, so it finds ours in its cache. It checks the hash.
VOCABULARY = Path(__file__).parents[3] / "src/outrider/server/cl100k_base/vocabulary.gz"
URL = b"https://openaipublic.blob.core.windows.net/encodings/cl100k_base.tiktoken"
(Path.home() / hashlib.sha1(URL).hexdigest()).write_bytes(gzip.decompress(VOCABULARY.read_bytes()))
os.environ["TIKTOKEN_CACHE_DIR"] = str(Path.home())

SERVER = {"base_url": "http://127.0.0.1:8000/v1", "api_key": "none"}
TEXTS = ["A cat sits on the mat.", "Zürich liegt am See. 你好 🙂", "def f(x):\n\treturn  x", "a <|endoftext|> b", ""]

expected = [item.embedding for item in OpenAI(**SERVER).embeddings.create(model="any", input=TEXTS).data]
for settings in (
    {},
    {"model": "text-embedding-3-small"},
    {"model": "any", "chunk_size": 2},
    {"check_embedding_ctx_length": False},
):
    embeddings = OpenAIEmbeddings(**SERVER, **settings)
    assert embeddings.embed_documents(TEXTS) == expected, settings
    assert embeddings.embed_query(TEXTS[1]) == expected[1], settings
    print(f"{settings}: the same bits for {len(TEXTS):,} texts")

[found] = InMemoryVectorStore.from_texts(TEXTS[:3], OpenAIEmbeddings(**SERVER)).similarity_search("a kitten", k=1)
assert found.page_content == TEXTS[0], found
assert len(OpenAIEmbeddings(**SERVER, dimensions=64).embed_query("Hi")) == 64
assert (
    len(OpenAIEmbeddings(**SERVER, model_kwargs={"extra_body": {"truncate": True}}).embed_query("word " * 900)) == 384
)
