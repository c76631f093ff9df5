# Retrieval: each question is embedded, its passages are ranked, and the best go into the answer.
# Batch summaries share the chat model. To try it on the simulator:
#   tokenstorm simulate
#   tokenstorm run conf/rag.yaml
# How much batch work fits beside it?
#   tokenstorm search conf/rag.yaml search.tenant=summaries
target:
  url: http://localhost:8000
dataset:
  mix:
    embed:
      # url: http://localhost:8001
      api: embeddings
      input_tokens: {min: 10, max: 60} # or your own questions: path: questions.jsonl
    rerank:
      # url: http://localhost:8002
      api: rerank
      prompt: "{embed.prompt}"
      documents: 20
      input_tokens: 200
      extra_body: {top_n: 4}
    answer:
      prompt: "{rerank.answer}\n\nGoing by these passages, answer: {embed.prompt}"
      output_tokens: {mean: 120, std: 30}
      slo: {ttft_ms: 1000, tpot_ms: 50, attainment: 0.95}
    summaries:
      rate: 1
      input_tokens: 2000
      output_tokens: 200
      slo: {e2e_ms: 30000, attainment: 0.95}
  chains:
    rag:
      steps: [embed, rerank, answer]
      rate: 2 # sessions a second
      slo: {session_ms: 6000, attainment: 0.95}
load:
  duration: 2m
