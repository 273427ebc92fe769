"""LlamaIndex's class must get the vectors that the SDK gets, and an index on them must find the right text."""

import asyncio

from llama_index.core import Document, VectorStoreIndex
from llama_index.embeddings.openai import OpenAIEmbedding
from openai import OpenAI

URL = "http://127.0.0.1:8000/v1"
TEXTS = ["A cat sits on the mat.", "Zürich liegt am See. 你好 🙂", "Interest rates rose again."]

embedding = OpenAIEmbedding(api_base=URL, api_key="none")
expected = [
    item.embedding for item in OpenAI(base_url=URL, api_key="none").embeddings.create(model="any", input=TEXTS).data
]
assert embedding.get_text_embedding_batch(TEXTS) == expected
assert asyncio.run(embedding.aget_query_embedding(TEXTS[1])) == expected[1]

index = VectorStoreIndex.from_documents([Document(text=text) for text in TEXTS], embed_model=embedding)
[found] = index.as_retriever(similarity_top_k=1).retrieve("What did the central bank do?")
assert found.text == TEXTS[2], found
print("The same bits, and the right text.")
