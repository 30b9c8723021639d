site_name: weightsmith
site_description: Weight surgery for language models
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false # it would be fetched from another site
extra_css: [tables.css]
plugins: [search]
markdown_extensions:
  - toc: {permalink: true}
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Walk-throughs:
      - guides/index.md
      - guides/chat.md
      - guides/qlora-to-gguf.md
      - guides/training-run.md
      - guides/delta.md
      - guides/merge.md
  - Merging:
      - averaging.md
      - merging.md
      - arithmetic.md
      - experts.md
      - search.md
  - Adapters:
      - adapters.md
      - adapter-types.md
      - adapter-trainers.md
      - combine-adapters.md
      - extract-adapter.md
  - Changing a model:
      - editing.md
      - vocabulary.md
      - transplant-tokenizer.md
      - deltas.md
  - Checking:
      - inspect.md
      - diff.md
      - verify.md
      - eval.md
  - Reading and writing:
      - inputs.md
      - output.md
      - training-saves.md
      - deepspeed.md
      - gguf.md
      - quantised.md
      - paddle.md
      - scale.md
  - Reference:
      - commands.md
      - messages.md
      - python-api.md
      - extending.md
      - checks.md
      - formats.md
      - delta-format.md
      - layouts.md
      - benchmarks.md
      - architecture.md
