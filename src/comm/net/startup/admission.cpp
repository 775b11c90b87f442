#include "comm/net/startup/admission.hpp"

#include <utility>

#include "comm/codec.hpp"
#include "comm/hash.hpp"
#include "comm/net/wording.hpp"
#include "comm/transport/tls/encryption.hpp"
#include "comm/transport/tls/identity.hpp"

namespace shoal::comm {
namespace {

constexpr const char* kKeyAdvice = "\nAll ranks must have the same key in SHOAL_KEY_FILE, or none may.";
constexpr const char* kEncryptAdvice = "\nGive all ranks the same SHOAL_ENCRYPT.";

}  // namespace

Authentication authentication_of(const Settings& settings) {
  return settings.key ? Authentication::KeyFile : settings.encrypts ? Authentication::OwnKeys : Authentication::None;
}

Admission::Admission(const Settings& settings, Store& store, const std::string& prefix, std::uint64_t job)
    : settings_(settings), store_(store), prefix_(prefix + "/" + std::to_string(job) + "/"), job_(job) {}

std::string Admission::local_name() const {
  if (settings_.transport == Transport::Tcp || authentication_of(settings_) != Authentication::OwnKeys) return {};
  return "shoal-" + std::to_string(job_) + "-join-" + std::to_string(Hash().add(settings_.host).value());
}

std::unique_ptr<Connection> Admission::secure(std::unique_ptr<Connection> plain, Side side) {
  if (!settings_.encrypts) return plain;
  if (settings_.key) return encrypt(std::move(plain), *settings_.key, side);
  const auto is_listed = [this](const std::string& fingerprint) {
    return store_.try_get(prefix_ + fingerprint).has_value();
  };
  if (!identity_) {
    identity_ = std::make_shared<Identity>();
    store_.set(prefix_ + identity_->fingerprint(), "+");
    // A store may still be sending the value when set() returns, and the other side is about to look for it.
    is_listed(identity_->fingerprint());
  }
  return encrypt(std::move(plain), Certified{identity_, is_listed}, side);
}

Fault Admission::fault_with_root(ErrorKind kind, const std::string& verb, const std::string& rest) const {
  const std::vector<int> names = {settings_.names[settings_.rank], settings_.names[0]};
  return {kind, rank_text(names[0]) + " " + verb + " " + rank_text(names[1]) + rest, names};
}

std::optional<Fault> Admission::objection_to(const Invitation& invitation) const {
  const auto differs = [this](const char* ours, const std::string& theirs) {
    return fault_with_root(ErrorKind::Mismatch, ours, theirs);
  };
  const Authentication ours = authentication_of(settings_);
  if (ours == invitation.authentication) return std::nullopt;
  if (ours == Authentication::KeyFile) return differs("has a key, but", std::string(" has none") + kKeyAdvice);
  if (invitation.authentication == Authentication::KeyFile)
    return differs("has no key, but", std::string(" has one") + kKeyAdvice);
  if (ours == Authentication::None)
    return differs("has SHOAL_ENCRYPT=0, but", std::string(" encrypts") + kEncryptAdvice);
  return differs("encrypts, but", std::string(" has SHOAL_ENCRYPT=0") + kEncryptAdvice);
}

std::optional<Fault> Admission::objection_to(const Connection& connection) const {
  if (const std::string reason = connection.refusal(); !reason.empty()) {
    return fault_with_root(
        ErrorKind::System, "could not agree on TLS with",
        "\nOpenSSL says: " + reason +
            ". Its policy on both machines (OPENSSL_CONF, or the system's crypto policy) must allow TLS "
            "1.3, one key exchange in common, and AES-128-GCM on both or on neither.");
  }
  if (!connection.is_forged() || !settings_.key) return std::nullopt;
  return fault_with_root(ErrorKind::Mismatch, "has another key than", kKeyAdvice);
}

void Admission::complain(const Fault& fault) { store_.set(prefix_ + "complaint", codec::encode(fault)); }

std::optional<Fault> Admission::complaint() const {
  const std::optional<std::string> value = store_.try_get(prefix_ + "complaint");
  return value ? codec::decode<Fault>(*value) : std::nullopt;
}

}  // namespace shoal::comm
