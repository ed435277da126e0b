site_name: irloom
theme:
  name: readthedocs
  highlightjs: false
extra_css: [api.css]

nav:
  - Overview: index.md
  - Kernels:
      - vectorize.md
      - language.md
      - numba.md
      - math.md
      - cuda.md
      - libdevice-lowering.md
  - Models:
      - fuser.md
      - serving.md
      - onnx-runtime.md
      - fx-analysis.md
      - onnx-analysis.md
      - compare.md
      - reports.md
  - Operators:
      - kernel-codegen.md
  - Reference:
      - api.md
      - limits.md
      - benchmarks.md
  - Internals:
      - architecture.md
      - graph-protocol.md
      - contributing.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [packages/*/src]
          options:
            docstring_style: null
            heading_level: 2
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            filters:
              - "!^_"
              - "^__call__$"
              # Members that only their own package uses.
              - "!^(bodies|formulas|label|result_types)$"
