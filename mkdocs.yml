site_name: Embertier
site_dir: build/site
use_directory_urls: false  # so that the built pages open from a folder too
exclude_docs: site/
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
hooks: [docs/site/pages.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_source: false
            show_root_toc_entry: false
            heading_level: 4
            show_attribute_values: false
            inherited_members: [collision_rate]
            filters: ["!^_", "^__(getitem|iter|len|exit)__$"]
            show_bases: false
            members_order: source
            docstring_style: null
nav:
  - index.md
  - Tutorials:
      - tutorials/large-tables.md
      - tutorials/recommender.md
      - tutorials/migrating.md
  - Store and train:
      - store.md
      - training.md
      - own-model.md
      - checkpoints.md
      - clicks.md
      - two-tower.md
      - search.md
  - Serve and ship:
      - serving.md
      - object-storage.md
      - kafka.md
      - redis.md
      - deployment.md
      - hps.md
  - Scale:
      - planning.md
      - compression.md
      - gpu.md
      - distributed.md
  - Reference:
      - Python: python.md
      - Options of the commands: options.md
      - commands.md
      - files.md
      - errors.md
      - benchmarks.md
      - format.md
  - Contribute:
      - contributing.md
      - internals.md
