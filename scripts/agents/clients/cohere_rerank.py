"""Both of Cohere's clients must read the ranking."""

import cohere

DOCUMENTS = ["Bananas are yellow.", "Berlin has 3.5 million inhabitants.", "Berlin has many museums."]

for kind in (cohere.Client, cohere.ClientV2):
    client = kind(api_key="none", base_url="http://127.0.0.1:8000")
    results = client.rerank(model="any", query="How many people live in Berlin?", documents=DOCUMENTS, top_n=2).results
    assert [result.index for result in results] == [1, 2], results
    print(kind.__name__, [result.relevance_score for result in results])
