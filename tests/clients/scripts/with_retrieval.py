"""A LangChain chain that finds passages, reranks them and answers. Its arguments: URL QUESTION."""

import json
import sys

import httpx
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

PASSAGES = [
    "The lighthouse of Varn is painted red and white.",
    "Tomatoes ripen faster in a paper bag.",
    "The keeper of the lighthouse of Varn has a dog, whose name is Biscuit.",
    "The ferry to the mainland leaves at nine.",
    "Lighthouse keepers once trimmed the wicks every four hours.",
    "A prime number has exactly two divisors.",
]
url, question = sys.argv[1:]


def rerank(state):
    texts = [document.page_content for document in state["found"]]
    body = {"model": "rerank", "query": state["question"], "documents": texts, "top_n": 1}
    [best] = (
        httpx.post(f"{url}/rerank", json=body, timeout=None).raise_for_status().json()["results"]
    )
    return best["document"]["text"]


# Otherwise LangChain sends the token ids of OpenAI's own tokenizer.
embeddings = OpenAIEmbeddings(model="embed", base_url=url, check_embedding_ctx_length=False)
retriever = InMemoryVectorStore.from_texts(PASSAGES, embeddings).as_retriever(
    search_kwargs={"k": 3}
)
prompt = ChatPromptTemplate.from_template("{passage}\n\n{question}")
answer = prompt | ChatOpenAI(model="chat", base_url=url, temperature=0, max_tokens=40)
chain = (
    {"question": RunnablePassthrough(), "found": retriever}
    | RunnablePassthrough.assign(passage=rerank)
    | RunnablePassthrough.assign(answer=answer | StrOutputParser())
)
state = chain.invoke(question)
print(json.dumps(state | {"found": [document.page_content for document in state["found"]]}))
