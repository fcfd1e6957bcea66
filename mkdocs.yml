site_name: art_geometry
site_description: Measure and improve the adversarial robustness of PyTorch classifiers
site_dir: build/site
use_directory_urls: false  # so that the built site also opens from a folder
strict: true
validation:
  anchors: warn
  omitted_files: warn
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/equations.py]
extra_css: [style.css]

theme:
  name: material
  font: false
  palette: {primary: blue grey, accent: blue}
  features: [content.code.copy, navigation.sections, navigation.footer]

nav:
  - Start here: index.md
  - Guides:
      - Evaluate a model: evaluating.md
      - Bring your model and data: data.md
      - Evaluate on tables: tables.md
      - Train a robust model: training.md
      - Certify a model: certifying.md
      - Make adversarial examples: attacking.md
      - Use the command line: command-line.md
      - Move from ART: migrating.md
      - Reproduce the papers: papers.md
  - Background:
      - Results: results.md
      - How the search works: search.md
      - The maths: maths.md
  - Reference:
      - Supported classifiers: classifiers.md
      - Speed, GPUs and torchrun: scaling.md
      - File formats: formats.md
      - API: api.md
  - Development:
      - Architecture: architecture.md

markdown_extensions:
  - tables
  - toc: {permalink: true}
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            members_order: source
            docstring_section_style: list
            filters: ["!^_"]
