// The stand-in as ATen and the product see a GPU. STAND_IN_GPUS, STAND_IN_CAPABILITY and STAND_IN_FREE_BYTES set what
// it claims to have.
#include "ops/gpu/driver.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

#include "base/environment.h"
#include "comm/device_links.h"
#include "device/stand_in/faults.h"
#include "device/stand_in/memory.h"
#include "device/stand_in/streams.h"
#include "ops/gpu/errors.h"

namespace shardtune {
namespace stand_in {
namespace {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

c10::Device own_device() { return {kType, static_cast<c10::DeviceIndex>(current_gpu())}; }

int64_t setting(const char* name, int64_t usual) {
  const std::optional<std::string> given = environment_variable(name);
  return given ? std::stoll(*given) : usual;
}

std::map<const std::byte*, size_t>& pinned_ranges() {
  static auto* const ranges = new std::map<const std::byte*, size_t>();
  return *ranges;
}

std::atomic<int64_t> reserved_on_device = 0;

// As CUDA's allocators do, it gives memory that a stream has freed to that stream alone, whose work is in order.
class Pool final : public c10::Allocator {
 public:
  explicit Pool(bool on_device) : on_device_(on_device) {}

  c10::DataPtr allocate(size_t bytes) override {
    const auto held = lock();
    TORCH_CHECK_WITH(OutOfMemoryError, !on_device_ || !strikes("memory"), "CUDA out of memory. Tried to allocate ",
                     bytes, " bytes.");
    if (on_device_ && strikes("malloc")) never_return();
    TORCH_CHECK(!strikes("shape"), "mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)");
    const Kind kind{current_stream(), std::bit_ceil(bytes + 1)};
    std::vector<Block*>& spare = spare_[kind];
    if (spare.empty() && on_device_) reserved_on_device += static_cast<int64_t>(kind.second);
    if (spare.empty()) spare.push_back(new Block{this, kind, new (std::align_val_t{256}) std::byte[kind.second]});
    Block* const block = spare.back();
    spare.pop_back();
    // NaN in every type.
    std::memset(block->memory, 0xff, bytes);
    if (on_device_) return {flipped(block->memory), block, &release, own_device()};
    pinned_ranges()[block->memory] = kind.second;
    return {block->memory, block, &release, c10::kCPU};
  }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    throw RunError("stand-in: no storage is cloned");
  }

 private:
  using Kind = std::pair<int, size_t>;  // A stream and a size.

  struct Block {
    Pool* pool;
    Kind kind;
    std::byte* memory;
  };

  static void release(void* context) {
    const auto held = lock();
    throw_any_error_of_freeing();
    auto* const block = static_cast<Block*>(context);
    block->pool->spare_[block->kind].push_back(block);
  }

  bool on_device_;
  std::map<Kind, std::vector<Block*>> spare_;
};

struct Runtime final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream_on(c10::Device device, int id) { return c10::Stream(c10::Stream::UNSAFE, device, id); }
  static int id_of(const c10::Stream& stream) { return static_cast<int>(stream.id()); }

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 8; }
  c10::Device getDevice() const override { return own_device(); }
  void setDevice(c10::Device device) const override {
    uncheckedSetDevice(device);
    trace(fmt::format(R"({{"op": "select", "gpu": {}}})", current_gpu()));
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_gpu() = static_cast<uint8_t>(device.index());
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = own_device();
    uncheckedSetDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override { return stream_on(device, current_stream()); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_on(stream.device(), std::exchange(current_stream(), id_of(stream)));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    const auto held = lock();
    return stream_on(device, new_stream());
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    const auto held = lock();
    synchronize(id_of(stream));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    const auto held = lock();
    delete static_cast<Event*>(std::exchange(*event, new Event(stand_in::record(id_of(stream)))));
  }
  void block(void* event, const c10::Stream& stream) const override {
    const auto held = lock();
    follow(*static_cast<Event*>(event), id_of(stream));
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
};

}  // namespace

c10::Allocator* device_allocator() {
  static auto* const pool = new Pool(/*on_device=*/true);
  return pool;
}

c10::Allocator* pinned_allocator() {
  static auto* const pool = new Pool(/*on_device=*/false);
  return pool;
}

bool is_pinned(const void* address) {
  const auto held = lock();
  const auto* const byte = static_cast<const std::byte*>(address);
  auto range = pinned_ranges().upper_bound(byte);
  if (range == pinned_ranges().begin()) return false;
  --range;
  return byte < range->first + range->second;
}

}  // namespace stand_in

namespace ops::gpu::driver {

int8_t device_type() {
  static const c10::DeviceType type = [] {
    c10::register_privateuse1_backend("standin");
    c10::impl::registerDeviceGuard(stand_in::kType, new stand_in::Runtime());
    at::RegisterPrivateUse1HooksInterface(new stand_in::Hooks());
    c10::SetAllocator(stand_in::kType, stand_in::device_allocator());
    return stand_in::kType;
  }();
  return static_cast<int8_t>(type);
}

int count() { return static_cast<int>(stand_in::setting("STAND_IN_GPUS", 4)); }
bool has_bf16(int index) { return compute_capability(index) >= 80; }
int compute_capability(int /*index*/) { return static_cast<int>(stand_in::setting("STAND_IN_CAPABILITY", 90)); }
int64_t free_bytes(int /*index*/) { return stand_in::setting("STAND_IN_FREE_BYTES", int64_t{16} << 30); }
int64_t used_bytes(int /*index*/) { return stand_in::reserved_on_device; }

void make_current(int index) { stand_in::current_gpu() = index; }
void* current_stream() { return std::bit_cast<void*>(intptr_t{stand_in::current_stream()}); }

// Work is done as it is asked for, so a stream is busy only while something holds it up.
std::shared_ptr<void> record_if_busy(void* stream) {
  if (stand_in::has_gpu_error()) throw_library_error("CUDA error: an illegal memory access was encountered");
  const stand_in::Event end = stand_in::end_of(static_cast<int>(std::bit_cast<intptr_t>(stream)));
  return stand_in::is_done(end) ? nullptr : std::make_shared<stand_in::Event>(end);
}

bool is_done(void* event) { return stand_in::is_done(*static_cast<const stand_in::Event*>(event)); }

void pin(std::span<std::byte> memory) {
  if (stand_in::strikes("pin")) stand_in::never_return();
  const auto held = stand_in::lock();
  stand_in::pinned_ranges()[memory.data()] = memory.size();
}

void unpin(std::byte* start) noexcept {
  const auto held = stand_in::lock();
  stand_in::pinned_ranges().erase(start);
}

}  // namespace ops::gpu::driver

std::unique_ptr<comm::DeviceLinks> comm::with_device_links(Group& hosts) { return shardtune_nccl_links(hosts); }

}  // namespace shardtune
