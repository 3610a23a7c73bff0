task: capitals_written
dataset_path: json
dataset_kwargs:
  data_files:
    test: capitals.jsonl
test_split: test
output_type: generate_until
doc_to_text: "What is the capital of {{country}}?"
doc_to_target: "{{cities[capital]}}"
generation_kwargs:
  until: ["."]
  max_gen_toks: 24
  temperature: 0
filter_list:
  - name: last_word
    filter:
      - function: regex
        regex_pattern: "(\\w+)$"
      - function: take_first
metric_list:
  - metric: exact_match
