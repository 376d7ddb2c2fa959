site_name: accel
strict: true
use_directory_urls: false
hooks: [scripts/site_pages.py]
validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_"]
            group_by_category: false
            line_length: 84
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - Overview: index.md
  - tutorial.md
  - Training:
      - trainer.md
      - engine.md
      - configs.md
      - callbacks.md
      - checkpoints.md
      - loggers.md
      - tuning.md
      - compiling.md
      - verify.md
      - lightning.md
  - Scaling:
      - distributed.md
      - clusters.md
      - storage.md
      - sharding.md
      - weights.md
      - estimate.md
  - Hardware:
      - accelerators.md
      - first-day.md
      - simulation.md
      - xla.md
      - migration.md
      - migration-rules.md
      - operators.md
      - export.md
      - new-hardware.md
  - Examples:
      - examples/finetune/README.md
  - Reference:
      - reference.md
  - The project:
      - performance.md
      - architecture.md
      - CONTRIBUTING.md
