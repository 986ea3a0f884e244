#include "model/starting_weights.h"

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "base/quantity.h"
#include "base/random.h"
#include "model/adapter_targets.h"

namespace shardtune::model {
namespace {

std::string name_in_model(const std::string& name) {
  return name.starts_with(kPeftPrefix) ? name.substr(std::string_view(kPeftPrefix).size()) : name;
}

// The path of the module that has this tensor.
std::string module_of(const std::string& name) {
  const std::string own = name_in_model(name);
  return own.substr(0, own.rfind('.'));
}

bool is_scaled(const unit::Parameter& parameter, const Config& config) {
  return config.head.scale != 1 && name_in_model(parameter.name) == kScoreName;
}

std::vector<float> mean_row(const weights::TensorFiles& files, const std::string& name, int64_t rows, int64_t cols) {
  constexpr int64_t kRowsPerRead = 256;
  std::vector<double> sums(cols);
  std::vector<float> values;
  for (int64_t first = 0; first < rows; first += kRowsPerRead) {
    values.resize(std::min(kRowsPerRead, rows - first) * cols);
    files.read_floats(name, first * cols, values);
    for (int64_t start = 0; start < std::ssize(values); start += cols) {
      for (int64_t j = 0; j < cols; ++j) sums[j] += values[start + j];
    }
  }
  for (double& sum : sums) sum /= static_cast<double>(rows);
  return {sums.begin(), sums.end()};
}

}  // namespace

StartingWeights::StartingWeights(const std::optional<fs::path>& model_folder,
                                 const std::optional<fs::path>& adapter_folder, uint64_t seed, Config& config)
    : embedding_name_(config.embedding_module() + ".weight"), seed_(seed) {
  using weights::TensorFiles;
  if (model_folder) base_ = std::make_shared<const TensorFiles>(TensorFiles::open_model(*model_folder));
  if (adapter_folder)
    adapter_ = std::make_shared<const TensorFiles>(TensorFiles::open_file(*adapter_folder / kAdapterWeightsFile));
  for (const Module& module : config.layer_modules()) modules_[module.weight_name()] = module;
  modules_[config.final_norm.as_module().weight_name()] = config.final_norm.as_module();
  config_ = config;
  if (!base_) return;
  const auto is_stored = [&](const std::string& name) { return base_->find(find_in_base(name).name()) != nullptr; };
  const std::string prefix = embedding_name_.substr(0, embedding_name_.find('.') + 1);
  if (!is_stored(embedding_name_) && base_->find(embedding_name_.substr(prefix.size())) != nullptr)
    missing_prefix_ = prefix;
  if (!config.tied || !is_stored(kHeadName)) return;
  embedding_is_stored_as_head_ = !is_stored(embedding_name_);
  if (!embedding_is_stored_as_head_ &&
      !base_->same_contents(find_in_base(embedding_name_).name(), find_in_base(kHeadName).name())) {
    log::warn("config.json ties the head to the embedding, but the files hold two different tensors; they stay apart");
    config_.tied = config.tied = false;
  }
}

bool StartingWeights::has_a_row_per_token(const unit::Parameter& parameter) const {
  const std::string name = name_in_model(parameter.name);
  return name == embedding_name_ || name == kHeadName;
}

// Under its own name if it is not there, for the message that says so.
StartingWeights::Origin StartingWeights::find_in_base(const std::string& name,
                                                      const std::vector<int64_t>& shape) const {
  if (!base_) return {nullptr, {{name}, shape}};
  const auto without_prefix = [&](const std::string& own) {
    return own.starts_with(missing_prefix_) ? own.substr(missing_prefix_.size()) : own;
  };
  const auto module = modules_.find(name);
  const Module* const stack = module != modules_.end() && module->second.is_stack() ? &module->second : nullptr;
  StoredForm form = StoredForm::find(config_, name, shape, stack, [&](const std::string& own) {
                      return base_->find(without_prefix(own)) != nullptr;
                    }).value_or(StoredForm{{name}, shape});
  for (std::string& own : form.names) own = without_prefix(own);
  return {base_.get(), std::move(form)};
}

StartingWeights::Origin StartingWeights::find_origin(const unit::Parameter& parameter) const {
  const std::string own = name_in_model(parameter.name);
  if (own == kScoreName && config_.head.is_new) return {nullptr, StoredForm::as_it_is(parameter)};
  if (is_of_adapter(parameter)) {
    StoredForm form = StoredForm::in_adapter(parameter);
    if (adapter_) form.names = {name_in_adapter(config_, *adapter_, parameter.name)};
    const bool is_there = adapter_ && adapter_->find(form.names.front()) != nullptr;
    if (is_there || is_lora(parameter) || own.ends_with(kTokenRows)) return {adapter_.get(), std::move(form)};
  }
  const bool is_embedding = own == embedding_name_ || (own == kHeadName && config_.tied);
  return find_in_base(!is_embedding                  ? own
                      : embedding_is_stored_as_head_ ? kHeadName
                                                     : embedding_name_,
                      parameter.shape);
}

void StartingWeights::bind(Architecture& model) {
  if (model.adapter) token_rows_ = model.adapter->token_rows;
  std::map<const unit::Parameter*, Projection*> projections;
  for (LayerPlan& layer : model.layers) {
    for (BlockPlan& block : layer.blocks) {
      for (LinearPlan& linear : block.linears) {
        for (Projection& own : linear.projections) {
          if (!linear.is_router) projections[&model.units[layer.unit].parameters[own.weight]] = &own;
        }
      }
    }
  }
  const std::vector<std::string> names = base_ ? base_->names() : std::vector<std::string>();
  std::set<std::string> unused(names.begin(), names.end());
  for (unit::Unit& unit : model.units) {
    for (unit::Parameter& parameter : unit.parameters) {
      if (!origins_.contains(parameter.name)) {
        origins_[parameter.name] = find_origin(parameter);
        for (const std::string& name : find_in_base(name_in_model(parameter.name), parameter.shape).form.names)
          unused.erase(name);
      }
      const auto projection = projections.find(&parameter);
      bind(model, parameter, projection == projections.end() ? nullptr : projection->second);
    }
  }
  find_other_parts(std::move(unused));
}

// `projection` is that of a linear weight which may be kept in a code.
void StartingWeights::bind(const Architecture& model, unit::Parameter& parameter, Projection* projection) {
  Origin& origin = origins_.at(parameter.name);
  parameter.stored = ops::DType::kF32;
  if (origin.files == nullptr) return;
  const auto turn = [&] {
    const int64_t height = parameter.shape[1];
    std::swap(parameter.shape[1], parameter.shape[2]);
    parameter.first_row = parameter.first_row / height * parameter.shape[1];
    parameter.rows = parameter.rows / height * parameter.shape[1];
    projection->transposed = !projection->transposed;
  };
  const bool is_stack = projection != nullptr && parameter.shape.size() == 3;
  if (const weights::TensorInfo* info = origin.files->find(origin.name());
      is_stack && info != nullptr && modules_.at(name_in_model(parameter.name)).may_be_turned) {
    const std::vector<int64_t>& shape = parameter.shape;
    if (info->shape != shape && info->shape == std::vector{shape[0], shape[2], shape[1]}) turn();
    if (origin.form.names.size() == 1) origin.form.shape = parameter.shape;
  }

  std::vector<int64_t> shape = origin.form.shape;
  const bool grows = config_.added_rows > 0 && has_a_row_per_token(parameter);
  if (grows) shape.front() -= config_.added_rows;
  std::set<ops::DType> types;
  std::set<std::optional<ops::Code>> codes;
  origin.form.for_each_piece(parameter.first_element(), parameter.size(), [&](const std::string& name, auto...) {
    types.insert(
        origin.files->require(name, shape, is_lora(parameter) ? "the adapter's rank on this model" : "config.json"));
    const weights::QuantisedTensor* const quantised = origin.files->find_quantised(name);
    codes.insert(quantised != nullptr ? quantised->code() : std::nullopt);
  });
  const bool is_read_as_stored = !grows && !is_scaled(parameter, config_) && origin.form.experts_last == 0;
  if (is_read_as_stored && types.size() == 1) parameter.stored = *types.begin();
  if (grows && parameter.first_row == 0)
    mean_rows_[parameter.name] = mean_row(*origin.files, origin.name(), shape.front(), shape.back());
  if (projection == nullptr || is_of_adapter(parameter)) return;
  parameter.code = model.code_for(codes.size() == 1 ? *codes.begin() : std::nullopt);
  // Its codes lie the other way round from what they decode to.
  if (parameter.code == ops::Code::kMxfp4) turn();
}

void StartingWeights::find_other_parts(std::set<std::string> unused) {
  // Some checkpoints store a second copy of a tied weight.
  unused.erase(find_in_base(kHeadName).name());
  for (const std::string& end : config_.ignored_tensors)
    std::erase_if(unused, [&](const std::string& name) { return name.ends_with(end); });
  std::vector<std::string> left_out;
  for (const std::string& name : unused) {
    if (!config_.is_other_part(name)) {
      left_out.push_back(name);
      continue;
    }
    other_parts_.push_back(*base_->find(name));
  }
  if (!left_out.empty()) {
    log::warn("the weights have {} that config.json does not call for, such as {}; they are left out",
              counted(std::ssize(left_out), "tensor"), left_out.front());
  }
}

StoredForm StartingWeights::form_in_result(const unit::Parameter& parameter) const {
  if (is_of_adapter(parameter)) return StoredForm::in_adapter(parameter);
  const Origin& origin = origins_.at(parameter.name);
  const bool keeps_own_name =
      origin.files == nullptr || (parameter.name == embedding_name_ && embedding_is_stored_as_head_);
  if (keeps_own_name) return StoredForm::as_it_is(parameter);
  StoredForm form = origin.form;
  for (std::string& name : form.names) {
    if (parameter.name.starts_with(missing_prefix_)) name.insert(0, missing_prefix_);
  }
  return form;
}

void StartingWeights::read_other_part(const std::string& name, int64_t first_byte, std::span<std::byte> bytes) const {
  base_->read_bytes(name, first_byte, bytes);
}

bool StartingWeights::is_head(const std::string& module) const {
  return module == (config_.tied ? config_.embedding_module() : kHeadModule);
}

void StartingWeights::read(const unit::Parameter& parameter, int64_t first_element, const ops::Matrix& values) const {
  read_own(parameter, first_element, values);
  if (!parameter.trained || !is_head(module_of(parameter.name))) return;
  for (const auto& [id, other] : head_row_sources_) {
    const int64_t begin = std::max(first_element, id * parameter.cols());
    const int64_t end = std::min(first_element + values.cols, (id + 1) * parameter.cols());
    if (begin < end)
      read_own(parameter, begin + (other - id) * parameter.cols(),
               values.col_range(begin - first_element, end - begin));
  }
}

void StartingWeights::read_own(const unit::Parameter& parameter, int64_t first_element,
                               const ops::Matrix& values) const {
  const Origin& origin = origins_.at(parameter.name);
  const bool grows = mean_rows_.contains(parameter.name);
  if (origin.files != nullptr && !grows && !is_scaled(parameter, config_)) {
    if (values.type != ops::DType::kI32) return read_stored(origin, first_element, values);
    const int64_t words = block_words(parameter.code.value_or(ops::Code::kNf4));
    const auto read_words = [&](const std::string& name, int64_t first, int64_t offset, int64_t count) {
      const ops::Matrix part =
          values.col_range(offset / ops::kBlockElements * words, count / ops::kBlockElements * words);
      origin.files->find_quantised(name)->read_words(first, part.bytes());
    };
    return origin.form.for_each_piece(first_element, values.cols / words * ops::kBlockElements, read_words);
  }
  const std::span floats(values.row<float>(0), values.cols);
  if (grows) return read_grown(parameter, first_element, floats);
  if (parameter.name.ends_with(kMagnitude)) return measure_rows(parameter, first_element, floats);
  if (parameter.name.ends_with(kTokenRows)) return read_token_rows(parameter, first_element, floats);
  if (origin.files == nullptr) return draw(parameter, first_element, floats);
  origin.files->read_floats(origin.name(), first_element, floats);
  for (float& value : floats) value = static_cast<float>(value / config_.head.scale);
}

void StartingWeights::read_stored(const Origin& origin, int64_t first_element, const ops::Matrix& values) const {
  const StoredForm& form = origin.form;
  if (form.experts_last > 0) {
    const RecentTensors::Values all =
        recent_->read(*origin.files, origin.name(), first_element + values.cols == form.piece_elements());
    for (int64_t i = 0; i < values.cols; ++i) values.row<float>(0)[i] = (*all)[form.stored_index(first_element + i)];
    return;
  }
  form.for_each_piece(first_element, values.cols,
                      [&](const std::string& name, int64_t first, int64_t offset, int64_t count) {
                        if (values.type != ops::DType::kF32)
                          return origin.files->read(name, first, values.col_range(offset, count));
                        origin.files->read_floats(name, first, std::span(values.row<float>(0) + offset, count));
                      });
}

std::vector<float> StartingWeights::head_row(int64_t id) const {
  const Origin head = find_origin({.name = kHeadName});
  expect(head.files != nullptr, "a base with a head");
  std::vector<float> row(config_.hidden);
  head.files->read_floats(head.name(), id * config_.hidden, row);
  return row;
}

std::optional<fs::path> StartingWeights::overwritten() const {
  for (const weights::TensorFiles* files : {base_.get(), adapter_.get()}) {
    if (std::optional<fs::path> file = files != nullptr ? files->overwritten() : std::nullopt) return file;
  }
  return std::nullopt;
}

// They start as the base's own.
void StartingWeights::read_token_rows(const unit::Parameter& parameter, int64_t first_element,
                                      std::span<float> values) const {
  const std::string name = name_in_model(parameter.name);
  const std::string module = name.substr(0, name.size() - std::string_view(kTokenRows).size());
  const Origin table = find_origin({.name = module + ".weight"});
  expect(table.files != nullptr && parameter.rows == 1, "one row of a base under the adapter");
  int64_t id = token_rows_.at(module)[parameter.first_row];
  if (parameter.trained && is_head(module) && head_row_sources_.contains(id)) id = head_row_sources_.at(id);
  table.files->read_floats(table.name(), id * parameter.cols() + first_element - parameter.first_element(), values);
}

void StartingWeights::read_grown(const unit::Parameter& parameter, int64_t first_element,
                                 std::span<float> values) const {
  const Origin& origin = origins_.at(parameter.name);
  const std::vector<float>& mean = mean_rows_.at(parameter.name);
  const int64_t stored = (parameter.shape.front() - config_.added_rows) * parameter.cols();
  const int64_t old = std::clamp<int64_t>(stored - first_element, 0, std::ssize(values));
  if (old > 0) origin.files->read_floats(origin.name(), first_element, values.first(old));
  for (int64_t i = old; i < std::ssize(values); ++i) values[i] = mean[(first_element + i) % parameter.cols()];
}

// With its magnitudes the lengths of the weight's rows, a new DoRA adapter changes nothing.
void StartingWeights::measure_rows(const unit::Parameter& magnitude, int64_t first_row, std::span<float> values) const {
  const Module& module = modules_.at(module_of(magnitude.name) + ".weight");
  const Origin weight = find_in_base(module.weight_name());
  expect(weight.files != nullptr, "a base under the adapter");
  std::vector<double> squares(values.size());
  if (module.kind == Module::Kind::kTransposedLinear) {
    // Each input has a stored row, with an element for each output.
    for (int64_t input = 0; input < module.inputs(); ++input) {
      weight.files->read_floats(weight.name(), input * module.outputs() + first_row, values);
      for (size_t i = 0; const double element : values) squares[i++] += element * element;
    }
  } else {
    std::vector<float> row(module.inputs());
    for (int64_t index = first_row; double& sum : squares) {
      weight.files->read_floats(weight.name(), index++ * module.inputs(), row);
      for (const double element : row) sum += element * element;
    }
  }
  std::ranges::transform(squares, values.begin(), [](double sum) { return static_cast<float>(std::sqrt(sum)); });
}

void StartingWeights::draw(const unit::Parameter& parameter, int64_t first_element, std::span<float> values) const {
  const RandomStream random = RandomStream(seed_).at("initial weights").at(parameter.name);
  if (parameter.name.ends_with(kFactorA)) {
    const float bound = 1 / std::sqrt(static_cast<float>(parameter.cols()));
    for (uint64_t element = first_element; float& value : values) value = (2 * random.uniform(element++) - 1) * bound;
  } else if (is_lora(parameter) || (parameter.name.ends_with("bias") && !modules_.contains(parameter.name))) {
    // With B at zero, a new adapter changes nothing.
    std::ranges::fill(values, 0.0F);
  } else {
    const auto found = modules_.find(name_in_model(parameter.name));
    const Module module = found == modules_.end() ? Module() : found->second;
    const float deviation = module.start_spread * static_cast<float>(config_.initializer_range);
    const bool is_looked_up = parameter.name == embedding_name_ || module.has_padding_row;
    const int64_t zero_row = is_looked_up ? config_.padding_id : -1;
    for (int64_t element = first_element; float& value : values) {
      value = element / parameter.cols() == zero_row ? 0 : module.start_mean + deviation * random.normal(element);
      ++element;
    }
  }
}

}  // namespace shardtune::model
