# The Python libraries that tests and benchmarks compare against. The product never needs them.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch=2.14.*=cpu_mkl*
  - numpy
  - openmpi=5.0
  - pip
  - pip:
      - transformers==5.17.*
      - tokenizers==0.23.*
      - peft==0.18.*
      - torchft==0.2.*
      - jinja2==3.1.*
      - pytest==9.*
      - mypy==2.5.*
      - ruff==0.17.*
