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
      - peft==0.22.*
      - trl==1.20.*
      - torchao==0.18.*
      - bitsandbytes==0.50.*
      - sacrebleu==2.6.*
      - tensorboard==2.22.*
      - torchft==0.2.*
      - torchtune==0.6.*
      - opentelemetry-sdk==1.45.*  # torchft imports a name that later versions lack.
      - pyarrow==27.*
      - openai==2.*
      - playwright==1.*
      - jinja2==3.1.*
      - pytest==9.*
      - pytest-xdist==3.*
      - mypy==2.5.*
      - ruff==0.17.*
