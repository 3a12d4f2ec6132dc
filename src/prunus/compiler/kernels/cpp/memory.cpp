// Memory that is used again, since fresh pages cost more than the arithmetic on them.

// Named, so that all libraries of kernels share the one pool.
namespace prunus {

constexpr size_t HUGE_PAGE = 2 << 20;
constexpr size_t LEAST_POOLED = 512;
constexpr size_t MOST_IDLE = 256 << 20;

// Streaming through small pages spends much of its time on translating addresses.
inline void ask_for_huge_pages(void* data, size_t bytes) {
#ifdef MADV_HUGEPAGE
  if (std::align(HUGE_PAGE, HUGE_PAGE, data, bytes))
    madvise(data, bytes / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
}

// Sizes are powers of two. The block that came back last goes out first, while it is in the cache,
// and the one that has waited longest is the first to be freed.
class Pool : public c10::Allocator {
 public:
  static Pool& shared() {
    static Pool* pool = new Pool;  // never destroyed, as tensors can outlive the library's statics
    return *pool;
  }

  c10::DataPtr allocate(size_t bytes) override {
    size_t size = LEAST_POOLED;
    while (size < bytes) size *= 2;
    void* block = take(size);
    return {block, block, [](void* block) { shared().put_back(block); }, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  void* take(size_t size) {
    const std::lock_guard guard(mutex);
    for (auto at = idle.end(); at != idle.begin();)
      if (const Block found = *--at; found.size == size) {
        idle.erase(at);
        idle_bytes -= size;
        return found.data;
      }
    void* block = std::aligned_alloc(size < HUGE_PAGE ? 64 : HUGE_PAGE, size);
    TORCH_CHECK_WITH(OutOfMemoryError, block, "there is no memory for ", size, " more bytes");
    ask_for_huge_pages(block, size);
    sizes[block] = size;
    return block;
  }

  void put_back(void* block) {
    const std::lock_guard guard(mutex);
    const size_t size = sizes.at(block);
    if (size > MOST_IDLE) return release(block);
    idle.push_back({block, size});
    for (idle_bytes += size; idle_bytes > MOST_IDLE; idle.pop_front()) {
      idle_bytes -= idle.front().size;
      release(idle.front().data);
    }
  }

  void release(void* block) {
    sizes.erase(block);
    std::free(block);
  }

  struct Block {
    void* data;
    size_t size;
  };

  std::mutex mutex;
  std::unordered_map<void*, size_t> sizes;
  std::deque<Block> idle;
  size_t idle_bytes = 0;
};

// Small weights lie side by side in huge pages. A chunk is freed with the last weight in it.
class WeightArena : public c10::Allocator {
 public:
  static constexpr size_t LEAST = 64 << 10, MOST = 2 * HUGE_PAGE, CHUNK = 8 * HUGE_PAGE;

  static WeightArena& shared() {
    static WeightArena* arena = new WeightArena;
    return *arena;
  }

  c10::DataPtr allocate(size_t bytes) override {
    const std::lock_guard guard(mutex);
    Chunk chunk = latest.lock();
    if (!chunk || used + bytes > CHUNK) {
      chunk = Chunk(static_cast<char*>(std::aligned_alloc(HUGE_PAGE, CHUNK)), std::free);
      TORCH_CHECK_WITH(OutOfMemoryError, chunk, "there is no memory for ", CHUNK, " more bytes");
      ask_for_huge_pages(chunk.get(), CHUNK);
      latest = chunk;
      used = 0;
    }
    char* data = chunk.get() + std::exchange(used, used + (bytes + 63) / 64 * 64);
    return {data, new Chunk(chunk), [](void* owner) { delete static_cast<Chunk*>(owner); }, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  using Chunk = std::shared_ptr<char>;

  std::mutex mutex;
  std::weak_ptr<char> latest;
  size_t used = 0;
};

}  // namespace prunus

namespace {

using namespace prunus;

Tensor new_result(at::IntArrayRef shape, at::ScalarType dtype = at::kFloat) {
  const bool is_large = c10::multiply_integers(shape) * c10::elementSize(dtype) >= LEAST_POOLED;
  return at::detail::empty_generic(shape, is_large ? &Pool::shared() : c10::GetCPUAllocator(),
                                   c10::DispatchKeySet(c10::DispatchKey::CPU), dtype, {});
}

Tensor new_weight(at::IntArrayRef shape, at::ScalarType dtype = at::kFloat) {
  const size_t bytes = c10::multiply_integers(shape) * c10::elementSize(dtype);
  if (bytes >= WeightArena::LEAST && bytes <= WeightArena::MOST)
    return at::detail::empty_generic(shape, &WeightArena::shared(),
                                     c10::DispatchKeySet(c10::DispatchKey::CPU), dtype, {});
  Tensor weight = at::detail::empty_cpu(shape, dtype);
  ask_for_huge_pages(weight.mutable_data_ptr(), weight.nbytes());
  return weight;
}

// Each thread has one of these for each use, with a vector's margin at the end.
template <int Use>
float* scratch(Int count) {
  static thread_local c10::DataPtr memory;
  static thread_local Int room = 0;
  if (room < count + LANES) {
    memory = Pool::shared().allocate((count + LANES) * sizeof(float));
    room = count + LANES;
  }
  return static_cast<float*>(memory.get());
}

}  // namespace
