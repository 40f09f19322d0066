# `make docs` builds the site in build/site with Zensical. Any warning fails the build.
site_name: ortcore
site_dir: build/site
docs_dir: build/pages # tests/generated/docs_site.py copies the pages here.
use_directory_urls: false # The pages also open straight from the disk.

nav:
  - Home:
      - README.md
      - Changelog: CHANGELOG.md
  - Running models:
      - docs/migrating.md
      - docs/cli.md
      - docs/memory.md
      - docs/language-models.md
      - docs/serving.md
      - docs/compiled-models.md
      - docs/cpu.md
      - docs/cuda.md
      - docs/torch.md
      - docs/onnxruntime-providers.md
      - docs/operators.md
      - docs/performance.md
      - docs/security.md
  - Writing providers:
      - docs/tutorial.md
      - docs/contract.md
      - docs/primitives.md
      - docs/npu.md
      - docs/array-libraries.md
      - docs/testing.md
      - docs/in-onnxruntime.md
      - "Example: WebGPU": examples/ortcore-webgpu/README.md
      - "Example: OpenVINO": examples/ortcore-openvino/README.md
  - API reference:
      - docs/api/README.md
      - docs/api/ortcore.md
      - docs/api/errors.md
      - docs/api/backend.md
      - docs/api/ray.md
      - docs/api/providers.md
      - docs/api/testing.md
      - docs/api/onnxruntime.md
  - Internals:
      - Contributing: CONTRIBUTING.md
      - docs/architecture.md
      - docs/internals/cpu-engine.md
      - docs/internals/cpu-kernels.md
      - docs/internals/classical-models.md
      - docs/internals/cuda.md
      - docs/internals/test-suites.md
      - docs/internals/releasing.md

theme:
  font: false # Web fonts would be fetched from another site.
  features: [navigation.tabs, navigation.footer, content.code.copy, search.highlight, toc.follow]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }
extra_css: [docs/style.css]

markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., providers, plugins_onnxruntime]
          options:
            # Sources and stubs are read, not imported, so native classes come from _native.pyi.
            allow_inspection: false
            preload_modules: [ortcore_providers]
            filters: public # A module's `__all__`, and a class's members that are not private.
            show_if_no_docstring: true
            inherited_members: true
            members_order: [__all__, source]
            group_by_category: false
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            signature_crossrefs: true
            line_length: 80
            show_source: false
            show_root_toc_entry: false
            show_symbol_type_heading: true
            docstring_section_style: list
