# Its paths start from this folder.
dataset_path: json
dataset_kwargs:
  data_files:
    test: questions.jsonl
test_split: test
