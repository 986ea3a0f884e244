# shellcheck shell=bash
# Configuring and building with a preset. Sourced by ./run, in the top folder.

PRESET=release
export SHARDTUNE_BUILD=$PWD/build
readonly BYTES_PER_JOB=$((2 << 30)) # What the compiler or clang-tidy takes for a file that includes libtorch.

# As many jobs as there are cores and free memory for, within a container's limits.
job_count() {
  if [[ -n ${CMAKE_BUILD_PARALLEL_LEVEL:-} ]]; then
    echo "$CMAKE_BUILD_PARALLEL_LEVEL"
    return
  fi
  local jobs bytes limit period
  jobs=$(OMP_NUM_THREADS='' OMP_THREAD_LIMIT='' nproc) # nproc prints these if they are set.
  bytes=$(($(sed -n 's/^MemAvailable: *\([0-9]*\) kB/\1/p' /proc/meminfo) * 1024))
  if read -r limit period 2>/dev/null </sys/fs/cgroup/cpu.max && [[ $limit != max ]] && ((limit < jobs * period)); then
    jobs=$(((limit + period - 1) / period))
  fi
  if read -r limit 2>/dev/null </sys/fs/cgroup/memory.max && [[ $limit != max ]] && ((limit < bytes)); then
    bytes=$limit
  fi
  ((jobs * BYTES_PER_JOB <= bytes)) || jobs=$((bytes / BYTES_PER_JOB))
  echo $((jobs > 0 ? jobs : 1))
}

# use_torch_of ENVIRONMENT FOLDER: from now on, builds in that folder against the CUDA libtorch in pip's PyTorch.
use_torch_of() {
  export SHARDTUNE_TORCH=$1/lib/python3.13/site-packages/torch
  find_environment nvcc envs/nvcc.yml
  export SHARDTUNE_NVCC=$ENVIRONMENT/bin/nvcc
  PRESET=cuda
  SHARDTUNE_BUILD=$PWD/$2
}

use_cuda() {
  find_environment cuda envs/cuda.yml
  use_torch_of "$ENVIRONMENT" build-cuda
}

has_nvidia_driver() { nvidia-smi --list-gpus >/dev/null 2>&1; }

# With paths relative to the clone, every clone gets the same hits.
use_ccache() {
  export CCACHE_DIR=$CACHE/ccache CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
}

# Starts afresh if the folder was configured for another environment, place or preset: CMake would keep the old ones.
configure() {
  find_environment build environment.yml
  export SHARDTUNE_ENV=$ENVIRONMENT
  use_environment manual envs/manual.yml
  use_ccache
  (
    local stamp=$SHARDTUNE_BUILD/.configured-for wanted
    wanted="$SHARDTUNE_ENV ${SHARDTUNE_TORCH:-} ${SHARDTUNE_NVCC:-} $PWD $(sha256sum <CMakePresets.json)"
    hold_lock "$SHARDTUNE_BUILD/.lock" "building"
    if [[ -f $SHARDTUNE_BUILD/build.ninja && -f $stamp && $(<"$stamp") == "$wanted" ]]; then exit 0; fi
    rm -f "$stamp"
    "$SHARDTUNE_ENV/bin/cmake" --preset "$PRESET" -B "$SHARDTUNE_BUILD" --fresh --log-level=ERROR >&2
    echo "$wanted" >"$stamp"
  )
}

# The stand-in device is built with CUDA's and NCCL's headers, which the program alone does not need.
configure_with_stand_in() {
  configure
  find_environment cuda-headers envs/cuda-headers.yml
  grep --quiet --line-regexp --fixed-strings "SHARDTUNE_CUDA_HEADERS:PATH=$ENVIRONMENT" "$SHARDTUNE_BUILD/CMakeCache.txt" || (
    hold_lock "$SHARDTUNE_BUILD/.lock" "building"
    "$SHARDTUNE_ENV/bin/cmake" -B "$SHARDTUNE_BUILD" --log-level=ERROR "-DSHARDTUNE_CUDA_HEADERS:PATH=$ENVIRONMENT" >&2
  )
}

# build TARGET
build() {
  if [[ $1 == all ]]; then configure_with_stand_in; else configure; fi
  (
    hold_lock "$SHARDTUNE_BUILD/.lock" "building"
    "$SHARDTUNE_ENV/bin/cmake" --build "$SHARDTUNE_BUILD" --parallel "$(job_count)" --target "$1" >&2
  )
}
