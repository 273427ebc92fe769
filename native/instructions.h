// The instructions that a program is made of. They point into memory that the caller owns.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "formats.h"

namespace outrider {

// Activations, [rows][width]. A stride of 0 repeats one row; null data is an absent operand.
struct Rows {
  float* data = nullptr;
  int64_t stride = 0;
  int width = 0;

  float* operator[](int64_t row) const { return data + row * stride; }
};

struct Matrix {
  uint8_t* data = nullptr;
  Format format = kF32;
  int out_features = 0, in_features = 0;
  const float* input_scales = nullptr;   // per input, if the stored columns were divided by them
  const int32_t* input_order = nullptr;  // the input that each column takes, if they are stored out of order
  const uint32_t* grid = nullptr;        // if the format has one, as `look_up` in simd/types.h reads it
  bool is_universal = false;             // the arithmetic that it is packed for, and used with
};

// A matrix, and where its input is put in the form that it multiplies. Equal forms may share one place.
struct StagedMatrix : Matrix {
  uint8_t* staged = nullptr;
};

// One layer's part of each block or slot of a pool.
struct Pool {
  uint8_t* data = nullptr;
  int64_t stride = 0;

  template <class T>
  T* at(int64_t index) const {
    return reinterpret_cast<T*>(data + index * stride);
  }
};

// Per slot, a ring of rows filed under their position.
struct Log {
  Pool pool;
  int rows = 0;
  int64_t row_floats = 0;

  float* row(int slot, int position) const { return pool.at<float>(slot) + position % rows * row_floats; }
};

struct KvLayer {
  Pool pool;
  Format format;
  int heads, head_dim;
  int shared_dim = 0;  // if not 0, it is a latent cache: one head, whose key is its value and this many more
  int window = 0;      // if not 0, a query sees only this many keys, its own the last
  // If not 0, the pool's entries are slots, each a ring of this many blocks. See kernels/block_table.h.
  int ring_blocks = 0;
  uint8_t* spill = nullptr;  // for a ring: a block for every kBlockTokens rows of the step
};

enum class Function {
  kCopy,           // a
  kAdd,            // a + b
  kMultiply,       // a * b
  kAffine,         // first * a + second
  kSigmoid,        // sigmoid(a)
  kSilu,           // silu(a)
  kSquaredRelu,    // max(a, 0)^2
  kSoftCap,        // first * tanh(a / first)
  kSoftplus,       // softplus(a), kept between first and second
  kSignedRoot,     // sign(a) * sqrt(max(|a|, first))
  kSigmoidGate,    // sigmoid(a) * b
  kSiluGate,       // silu(a) * b
  kGeluGate,       // gelu(a) * b, in its tanh form
  kClampedSwiglu,  // a * sigmoid(first * a) * (b + 1), with a at most `second`, and b within it on both sides
  kSitu,           // cap(a) * sigmoid(a) * cap(b), with soft caps of first and second. 0 is no cap
  kDecay,          // exp(a * b)
  kSoftplusDecay,  // exp(softplus(a) * b)
  kBoundedDecay,   // exp(first * sigmoid(-a * b))
  kGelu,           // gelu(a), in its tanh form
  kExactGelu,      // a * (1 + erf(a / sqrt(2))) / 2
};

// A function of one or two values, with its settings.
struct Formula {
  Function function;
  float first, second;
};

struct Embed {
  Matrix table;
  Rows out;
  bool is_replaceable;  // by a row's own embedding
};

// out = the row of the table that the row's one value names, or the nearest that there is.
struct LookUp {
  Rows table, index, out;
  int table_rows;
};

// out = each row's token, less `origin`.
struct Tokens {
  Rows out;
  int origin;
};

// A row of the table for each head, found by a hash of the row's token and those before it.
struct NgramEmbed {
  Matrix table;
  Rows earlier, out;  // the tokens before each row, the nearest first, less end_token
  int end_token;      // it stands for every token before it too
  std::vector<uint64_t> multipliers;
  std::vector<int32_t> first_rows;  // of each head's part of the table, and the end of the last

  int heads() const { return static_cast<int>(first_rows.size()) - 1; }

  // The first heads hash two tokens, the next as many hash three, and so on.
  int table_row(int token, int row, int head) const {
    uint64_t hash = token * multipliers[0];
    bool has_ended = false;
    for (int back = 0; back <= head / (heads() / earlier.width); ++back) {
      const float offset = earlier[row][back];
      has_ended |= !(offset != 0 && offset > -0x1p24f && offset < 0x1p24f);
      hash ^= (int64_t{end_token} + (has_ended ? 0 : static_cast<int>(offset))) * multipliers[back + 1];
    }
    const int64_t size = first_rows[head + 1] - first_rows[head];
    return first_rows[head] + static_cast<int>((static_cast<int64_t>(hash) % size + size) % size);
  }
};

// out = gating(x gate, x weight) + addend, less what is absent.
struct Projection {
  StagedMatrix weight, gate;
  Rows addend, out;
  Formula gating;
};

// Projections of one input.
struct Matmul {
  Rows x;
  std::vector<StagedMatrix> stagings;  // one matrix for each staged form
  std::vector<Projection> projections;
};

// Equal matrices, packed as one tall matrix in which each starts a column group.
struct Stack : StagedMatrix {
  int size = 0, member_outputs = 0;

  int first_output(int member) const { return member * (out_features / size); }
};

// Each head of a row times its own member.
struct HeadMatmul {
  Rows x, out;
  Stack weight;
};

// out = the numbers of the chosen experts, best first, then their weights.
struct Route {
  Rows logits, bias, scales, out;
  bool sigmoid, normalised;
  float gain, eps;
  int groups, chosen_groups;  // only the experts of the best groups are chosen from
};

// Visits to one expert that lie together in sorted order. A visit is one row's choice of one expert.
struct ExpertGroup {
  int32_t expert, first, visits;
};

struct Experts {
  Rows x, routes, out;
  Stack gate, up, down;  // each stages a row per visit. With no gate, the activation takes only `up`
  Formula activation;
  Rows inner_biases, outer_biases;  // a row per expert: gate's and up's in turns, and down's
  Rows hidden, results;             // a row per visit, sorted by expert
  int32_t* sorted;                  // per visit, its place in that order
  int32_t* num_groups;
  ExpertGroup* groups;
};

// A softmax over `values`, within each row. With no norm, a value's score is scale * (value . query).
struct Mix {
  Rows norm, query, out;
  std::vector<Rows> values;
  float eps, scale;
};

// Each column, as many times in a row as fills `out`, and times `factors` if there are any.
struct Repeat {
  Rows x, factors, out;
};

// The sum of each of as many equal groups as `out` has columns.
struct GroupSum {
  Rows x, out;
};

// Over each `group` values: out = x / sqrt(mean(x^2) + eps) * gain * weight. The weight is a group's, or the row's.
struct Norm {
  Rows x, weight, out;
  int group;
  float eps, gain;
  bool clips;  // then out = x * min(1, gain / (sqrt(sum(x^2)) + eps))
};

// out = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias
struct LayerNorm {
  Rows x, weight, bias, out;
  float eps;
};

// out = x, kept between the row's one value of `low` and of `high`.
struct Clamp {
  Rows x, low, high, out;
};

struct Pointwise {
  Formula formula;
  Rows a, b, out;
};

// out = 1 + beta * log(n), where n is 1 + position / period in whole numbers, or else max(1, (position + 1) / period).
struct PositionGain {
  Rows out;
  float beta;
  int period;
  bool stepped;
};

// out = gain * [cos | sin]((position + shift) * frequencies)
struct RopeAngles {
  std::vector<float> frequencies;
  Rows out;
  float gain;
  int shift;
  std::vector<int> axes;  // for each frequency, which of the row's positions it takes
  Rows positions;         // if given, in place of the step's
};

struct Rope {
  Rows x, angles, out;
  int head_dim;
};

struct StoreKv {
  Rows k, v;  // for a latent cache, the shared part of the key, and the latent
  KvLayer cache;
};

// Writes each row's key to an indexer's pages, and chooses the groups of keys that the row attends to.
struct ChooseKeys {
  Rows q, k, out;  // out = the numbers of the best whole groups, ascending: as many as it has room for, or as there are
  Pool pool;
  Format format;
  int group;  // its tokens. Its key is that of the last
};

struct Attention {
  Rows q, out;
  KvLayer cache;
  float scale;
  int first_position;  // keys before it do not exist; it lies in the first block
  float* partials;     // room for the results of single spans, so that threads can share one query
  int64_t partial_floats;
  Rows shared_q{};  // for a latent cache
  Rows sinks{};     // per head, the score of one more key, whose value is zero
  // A key gets the score relative[head] . distances[:, how far back it lies], if that has such a column.
  Rows relative{}, distances{};
  Rows chosen{};  // as ChooseKeys gives them. A query sees only these groups, and the unfinished one
  int chosen_group = 0;
  bool is_bidirectional = false;  // a query sees the keys up to its `Step::key_ends`
};

// Attention within each chunk, with no cache.
struct ItemAttention {
  Rows q, k, v, out;
  int head_dim;
  float scale;
  bool may_round;  // its operands, to 16-bit integers
  float* packed;   // room for kItemPackedWords for each value of k
};

// A value's rows at earlier positions: in the step, in the log, or in the slot's window of the last `length`.
struct History {
  Rows x;
  int length;
  Pool window;
  Log log;
};

// A depthwise convolution over positions, then perhaps a bias and SiLU.
struct CausalConv {
  History inputs;
  Rows taps, bias, out;  // taps is [num_taps][channels], the oldest first
  int num_taps, dilation;
  bool silu;
};

// out = the inputs of one position back, then of two, and so on.
struct Earlier {
  History inputs;
  Rows out;
};

struct DeltaRule {
  Rows q, k, v, decay, beta, out;
  Rows skip;  // if given, it is Mamba-2's scan: nothing is recalled, and each head adds skip * v to its output
  int key_heads, value_heads, key_dim, value_dim;
  int decays;  // per head: 1, or key_dim
  Pool state;
  Format format;
  Log log;  // per value head: k, the correction, the decays
};

using Instruction = std::variant<Embed, Tokens, NgramEmbed, Matmul, HeadMatmul, Route, Experts, Mix, Repeat, GroupSum,
                                 Norm, Pointwise, PositionGain, RopeAngles, Rope, StoreKv, ChooseKeys, Attention,
                                 CausalConv, Earlier, DeltaRule, LookUp, LayerNorm, Clamp, ItemAttention>;

}  // namespace outrider
