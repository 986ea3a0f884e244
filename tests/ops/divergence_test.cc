#include "ops/divergence.h"

#include <limits>

#include "ops/kernel_comparison.h"

namespace shardtune::ops {
namespace {

constexpr int64_t kRows = 5;
constexpr int64_t kTileIds = 37;
constexpr int64_t kIds = 3 * kTileIds;
constexpr std::array kLabels = {0, 36, 37, 74, 110};

struct Logits {
  Matrix student;
  Matrix teacher;
};

// As the head sweeps them, for a head that is the identity: `running` is then the terms themselves.
struct Swept {
  std::vector<float> values;
  std::vector<float> carried_gradient;  // From the running sums,
  std::vector<float> final_gradient;    // and from `divergence_gradient`.
};

Swept sweep_tiles(Bench& b, const Divergence& loss, const Logits& logits, DType type = DType::kF32) {
  const int64_t terms = loss.terms();
  const Matrix labels = b.from(std::vector<int32_t>(kLabels.begin(), kLabels.end()), kRows, DType::kI32);
  const Matrix state = b.from(std::vector<float>(kRows * kDivergenceStateSize), kRows, DType::kF32);
  for (int64_t row = 0; row < kRows; ++row) {
    for (const int64_t max : {kStudentMax, kTeacherMax})
      b.set(state, row, max, -std::numeric_limits<float>::infinity());
  }
  const auto tile = [&](int64_t first) {
    return DivergenceTile{
        loss, logits.student.col_range(first, kTileIds), logits.teacher.col_range(first, kTileIds), 0, first, labels,
        state};
  };
  for (int64_t first = 0; loss.has_mixture() && first < kIds; first += kTileIds)
    b.kernels.divergence_tile(tile(first), {.measures = false});
  const Matrix running = b.from(std::vector<float>(kRows * terms * kIds), kRows, DType::kF32);
  for (int64_t first = 0; first < kIds; first += kTileIds) {
    const Matrix of_tile = b.random(kRows, terms * kTileIds, type);
    b.kernels.divergence_tile(tile(first), {.normalises = !loss.has_mixture(), .terms = of_tile, .running = running});
    for (int64_t term = 0; term < terms; ++term)
      b.kernels.copy(of_tile.col_range(term * kTileIds, kTileIds), running.col_range(term * kIds + first, kTileIds));
  }
  const Matrix values = b.random(kRows, 1);
  const Matrix scales = b.random(kRows, terms + 1);
  b.kernels.divergence_result({loss, 0, state, values, scales});

  const Matrix whole = b.random(kRows, kIds, type);
  for (int64_t first = 0; first < kIds; first += kTileIds)
    b.kernels.divergence_gradient(tile(first), scales, whole.col_range(first, kTileIds));
  const Matrix carried = b.random(kRows, kIds);
  for (int64_t term = 0; term < terms; ++term) {
    b.kernels.scale_rows(running.col_range(term * kIds, kIds), scales.col_range(term, 1), carried,
                         term == 0 ? Write::kOverwrite : Write::kAdd);
  }
  Swept swept{b.read(values), b.read(carried), b.read(whole)};
  const std::vector<float> of_labels = b.read(scales.col_range(terms, 1));
  for (int64_t row = 0; row < kRows; ++row) swept.carried_gradient[row * kIds + kLabels[row]] += of_labels[row];
  return swept;
}

std::vector<double> log_softmax(std::vector<double> logits, double temperature) {
  const double max = std::ranges::max(logits);
  double sum = 0;
  for (double& logit : logits) sum += std::exp(logit = (logit - max) / temperature);
  for (double& logit : logits) logit -= std::log(sum);
  return logits;
}

// The definition, for one token.
double plain_loss(const Divergence& loss, const std::vector<double>& student, const std::vector<double>& teacher,
                  int label) {
  const std::vector<double> s = log_softmax(student, loss.temperature);
  const std::vector<double> t = log_softmax(teacher, loss.temperature);
  const double beta = loss.beta;
  double divergence = 0;
  for (int64_t id = 0; id < kIds; ++id) {
    const double m = std::log(beta * std::exp(t[id]) + (1 - beta) * std::exp(s[id]));
    const double of_teacher = std::exp(t[id]) * (t[id] - m);
    const double of_student = std::exp(s[id]) * (s[id] - m);
    divergence += beta == 0 ? of_teacher : beta == 1 ? of_student : beta * of_teacher + (1 - beta) * of_student;
  }
  return loss.teacher_weight * divergence - loss.label_weight() * log_softmax(student, 1)[label];
}

// With the gradient by central differences.
Swept by_definition(Bench& b, const Divergence& loss, const Logits& logits) {
  constexpr double kStep = 1e-4;
  Swept wanted;
  for (int64_t row = 0; row < kRows; ++row) {
    const std::vector<float> s = b.read(logits.student.row_range(row, 1));
    const std::vector<float> t = b.read(logits.teacher.row_range(row, 1));
    const auto moved = [&](int64_t id, double by) {
      std::vector<double> student(s.begin(), s.end());
      student[id] += by;
      return plain_loss(loss, student, {t.begin(), t.end()}, kLabels[row]);
    };
    wanted.values.push_back(static_cast<float>(-moved(0, 0)));
    for (int64_t id = 0; id < kIds; ++id)
      wanted.final_gradient.push_back(static_cast<float>((moved(id, kStep) - moved(id, -kStep)) / (2 * kStep)));
  }
  return wanted;
}

// A gap is made of four logs of up to 16, each rounded at that size, though the gradient is far smaller.
constexpr float gradient_tolerance(DType type) { return std::max(4 * 16 * 0x1p-24F, tolerance_of(type)); }

TEST(Divergence, IsItsDefinitionInEveryForm) {
  for (const float beta : {0.0F, 0.3F, 1.0F}) {
    for (const Divergence& loss : {Divergence{beta, 1, 1}, {beta, 1, 0.4F}, {beta, 2.5F, 0.7F}}) {
      SCOPED_TRACE(testing::Message() << "beta " << beta << " at " << loss.temperature);
      for_each_form([&](Kernels& kernels) {
        Bench b(kernels);
        const Logits logits{b.random(kRows, kIds, DType::kF32, 3), b.random(kRows, kIds, DType::kF32, 4)};
        // So far above the first tiles that they have no weight left.
        b.set(logits.student, 1, 100, 150);
        b.set(logits.teacher, 1, 100, 140);
        const Swept wanted = by_definition(b, loss, logits);
        for (const DType type : kActivationTypes) {
          const Swept got = sweep_tiles(b, loss, logits, type);
          EXPECT_TRUE(is_near(got.values, wanted.values, tolerance_of(DType::kF32)));
          EXPECT_TRUE(is_near(got.carried_gradient, wanted.final_gradient, gradient_tolerance(type)));
          EXPECT_TRUE(is_near(got.final_gradient, wanted.final_gradient, gradient_tolerance(type)));
        }
      });
    }
  }
}

// Adding to all of a model's logits changes nothing, so in bf16 it must not cost the reverse KL its digits.
TEST(Divergence, LosesNothingToAnOffsetBetweenTheModels) {
  for_each_form([](Kernels& kernels) {
    Bench b(kernels);
    const Matrix student = b.random(kRows, kIds);
    std::vector<float> teacher = b.read(student);
    for (size_t i = 0; const float noise : b.read(b.random(kRows, kIds, DType::kF32, 0.1F))) teacher[i++] += 40 + noise;
    const Logits logits{student, b.from(teacher, kRows, DType::kF32)};
    const Divergence loss{.beta = 1};
    EXPECT_TRUE(is_near(sweep_tiles(b, loss, logits, DType::kBF16).carried_gradient,
                        by_definition(b, loss, logits).final_gradient, tolerance_of(DType::kBF16)));
  });
}

TEST(Divergence, PassesOnANanOfEitherModel) {
  for (const float beta : {0.0F, 0.3F, 1.0F}) {
    for_each_form([&](Kernels& kernels) {
      Bench b(kernels);
      const Logits logits{b.random(kRows, kIds), b.random(kRows, kIds)};
      b.set(logits.student, 0, 50, std::nanf(""));
      b.set(logits.teacher, 1, 50, std::nanf(""));
      const std::vector<float> values = sweep_tiles(b, {.beta = beta}, logits).values;
      EXPECT_TRUE(std::isnan(values[0]) && std::isnan(values[1]) && std::isfinite(values[2])) << beta;
    });
  }
}

}  // namespace
}  // namespace shardtune::ops
