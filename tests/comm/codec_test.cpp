#include "comm/codec.hpp"

#include <gtest/gtest.h>

#include <random>

namespace shoal::comm::test {
namespace {

enum class Colour : std::uint8_t { Red, Green };
constexpr bool is_valid(Colour colour) { return colour <= Colour::Green; }

struct Nothing {
  bool operator==(const Nothing&) const = default;
};

struct Sample {
  bool flag = false;
  Colour colour = Colour::Red;
  std::array<std::int16_t, 2> pair{};
  std::map<int, std::string> names;
  std::vector<std::optional<std::variant<Nothing, std::uint64_t>>> choices;
  std::set<float> numbers;
  auto fields() { return std::tie(flag, colour, pair, names, choices, numbers); }
  bool operator==(const Sample&) const = default;
};

Sample random_sample(std::mt19937& random) {
  Sample sample{random() % 2 == 0, static_cast<Colour>(random() % 2), {static_cast<std::int16_t>(random()), -1}};
  while (random() % 3 != 0) sample.names[static_cast<int>(random())] = std::string(random() % 5, '\0');
  while (random() % 4 != 0) {
    if (auto& choice = sample.choices.emplace_back(); random() % 3 != 0) choice = Nothing();
    if (random() % 2 == 0) sample.choices.back() = std::uint64_t{random()};
  }
  while (random() % 2 != 0) sample.numbers.insert(static_cast<float>(random()) / 3);
  return sample;
}

TEST(Codec, HasTheDocumentedBytes) {
  const Sample sample{true, Colour::Green, {2, -1}, {{3, "a"}}, {std::nullopt, Nothing()}};
  const std::string bytes{1,   1, 2, 0, '\xff', '\xff', 1, 0, 0, 0, 3, 0, 0, 0, 1, 0, 0, 0,
                          'a', 2, 0, 0, 0,      0,      0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0};
  EXPECT_EQ(codec::encode(sample), bytes + std::string(4, 0));
  EXPECT_FALSE(codec::decode<Colour>("\2"));
  EXPECT_FALSE((codec::decode<std::variant<Nothing, int>>(codec::encode(2))));
  EXPECT_FALSE(codec::decode<std::vector<std::string>>("\xff\xff\xff\xff"));
}

TEST(Codec, TakesAStructOfIntegersWithoutFields) {
  struct Plain {
    std::int16_t first, second;
    bool operator==(const Plain&) const = default;
  };
  EXPECT_EQ(codec::encode(Plain{1, 2}), (std::string{1, 0, 2, 0}));
  EXPECT_EQ(codec::decode<Plain>(std::string{1, 0, 2, 0}), (Plain{1, 2}));
  EXPECT_FALSE(codec::decode<Plain>(std::string{1, 0, 2}));
}

TEST(Codec, TakesAWholeValueAndNothingElse) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const Sample sample = random_sample(random);
    const std::string bytes = codec::encode(sample);
    EXPECT_EQ(codec::decode<Sample>(bytes), sample);
    EXPECT_FALSE(codec::decode<Sample>(bytes + '\0'));
    EXPECT_FALSE(codec::decode<Sample>(bytes.substr(0, random() % bytes.size())));

    const std::string framed = codec::frame(sample) + "next";
    std::string_view rest = std::string_view(framed).substr(0, random() % (bytes.size() + 4));
    EXPECT_FALSE(codec::take_frame<Sample>(rest, bytes.size()));
    rest = framed;
    EXPECT_THROW(codec::take_frame<Sample>(rest, bytes.size() - 1), std::invalid_argument);
    EXPECT_EQ(codec::take_frame<Sample>(rest, bytes.size()), sample);
    EXPECT_EQ(rest, "next");
  }
}

}  // namespace
}  // namespace shoal::comm::test
