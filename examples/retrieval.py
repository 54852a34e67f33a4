"""Answer a question from a few passages: find some by embedding, pick the best by reranking, and ask a model."""

import argparse

import puna

PASSAGES = [
    "The library opens at nine on weekdays, and at ten on Saturdays.",
    "Members may borrow up to twelve books at a time.",
    "A book may be kept for three weeks, and renewed twice.",
    "A late book costs twenty cents a day.",
    "The reading room on the second floor has printers.",
    "The cafe beside the entrance closes at five.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="How long can I keep a book?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct:q8_0")
parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
args = parser.parse_args()

# Embeddings have length 1, so their product is the cosine. A real program would keep those of the passages.
with puna.load(args.embedder) as embedder:
    similarities = embedder.embed(PASSAGES) @ embedder.embed([args.question])[0]
candidates = [PASSAGES[index] for index in similarities.argsort()[-3:]]

# A reranker reads the question beside each passage, which is slower and more exact.
with puna.load(args.reranker) as reranker:
    passage = candidates[reranker.rerank(args.question, candidates).argmax()]
print("Passage:", passage)

with puna.load(args.model) as model:
    prompt = f"Context: {passage}\n\nQuestion: {args.question}\nAnswer briefly, from the context."
    print("Answer:", model.chat(prompt, temperature=0, max_tokens=100))
